# Every key, the most used first. A key that is left out takes the value shown here; keep `train:` itself.
# As it stands this runs the demo; `reelmill init --preset` writes the values for a real model.
# The docs/ that are named here are in Reelmill's repository.

data:
  source: demo            # demo, a folder, a manifest, a WebDataset tar, or a list of those; see docs/datasets.md
  repeats: 1              # times that a source is seen in an epoch: one number, or a list with one per source
  columns:                # of a manifest; null finds the usual names
    media: null           # the file's path
    caption: null         # its caption, or a list of them
    start: null           # where in the file the clip begins: seconds, or h:mm:ss.s
    end: null             # and where it ends
  encoding: null          # of captions and manifests that are not Unicode, such as cp932; null assumes cp1252
  default_caption: null   # text for files without a caption; null leaves them out and lists them
  require_captions: false # true makes a file without a caption an error
  trigger: ""             # a word to put before every caption that lacks it
  caption_per_line: false # true makes each line of a caption a caption of its own; one is drawn each epoch
  seed: 0                 # decides the held-out split and the cached degradations

model:
  name: scratch           # scratch, or the diffusers folder or hub id of a Wan or CogVideoX model
  expert: auto            # which transformer of Wan 2.2 A14B to train: high_noise or low_noise; auto is high_noise
  text_length: auto       # tokens of a caption that are read; auto is the model's own
  files:                  # ComfyUI's .safetensors files, each read in place of that part of a Wan model.name
    transformer: null     # from models/diffusion_models; of Wan 2.2 A14B, the high-noise one
    transformer_2: null   # its low-noise one
    vae: null             # from models/vae
    text_encoder: null    # from models/text_encoders
    image_encoder: null   # from models/clip_vision, for Wan 2.1 image-to-video
  scratch:                # read only when name is scratch
    vae: builtin          # builtin, or the folder or hub id of an image, Wan or CogVideoX VAE, or of a pipeline
    text_encoder: builtin # builtin, or likewise of a T5, UMT5 or CLIP text model
    layers: 3             # transformer blocks
    heads: 8              # attention heads
    head_dim: 12          # width of a head; even
    ffn_dim: 256          # width of the feed-forward layers

train:
  method: full            # lora or full
  steps: 1500             # optimizer steps; raising it continues the run if the schedule is constant
  batches_per_step: 2     # micro-batches in a step, over all devices; at least runtime.processes / sp_size
  optimizer:
    name: adamw           # adam, adamw, adam8bit, adamw8bit or prodigy
    lr: 0.002             # peak learning rate; for Wan try 1e-4 (lora) or 1e-5 (full); 1 for prodigy
    betas: [0.9, 0.99]    # decay of the two moments
    eps: 1.0e-8           # added to the denominator
    weight_decay: 0.0     # adam adds it to the gradient, adamw decouples it; biases and norms get none
    prodigy:              # read only when name is prodigy
      beta3: null         # decay of the step size's statistics; null is the root of the second beta
      decouple: true      # weight decay as in adamw
      use_bias_correction: false  # Adam's correction of the first steps
      safeguard_warmup: false     # keep a warm-up from inflating the step size
      d0: 1.0e-6          # the first step size
      d_coef: 1.0         # multiplies the step size that is found; tune this, not lr
      growth_rate: null   # the most that it may grow in a step, such as 1.02; null is no limit
      slice_p: 1          # estimate from every Nth weight, to save memory; above 1 needs single or ddp
  lora:
    rank: 32              # width of each adapter
    alpha: 32             # the adapter is scaled by alpha / rank
    targets: [to_q, to_k, to_v, to_out.0]  # endings of layer names; also net.0.proj, net.2
  schedule:
    name: constant        # constant, or linear or cosine, which fall towards 0 at train.steps
    warmup_steps: 50      # the rate rises from 0 over these
  precision: auto         # auto, fp32, bf16 or fp16; auto is bf16 on a GPU that has it, fp32 on a CPU
  tf32: true              # let a GPU use TF32 for fp32 products
  fp8: false              # hold a LoRA's frozen weights in 8 bits: half the memory, and slightly lossy
  loss_scale: 65536       # where fp16's loss scale starts; it halves on overflow
  max_grad_norm: 1.0      # gradients are clipped to this norm; 0 turns that off
  caption_dropout: 0.1    # share of samples that get the empty caption, which guidance needs
  timesteps:
    distribution: uniform # uniform or logit_normal
    shift: auto           # above 1 favours noisier steps; auto is the model's own
  ema:
    enabled: true         # keep a moving average of the trained weights
    decay: 0.9999         # reached gradually, so that short runs benefit too
  masks:                  # which latent frames are given -> probability; see docs/conditioning.md
    identity: 1.0         # none; it takes whatever the others leave
    image_head: 0.0       # the first, as an image
    image_tail: 0.0       # the last, as an image
    image_head_tail: 0.0  # both
    image_random: 0.0     # any one, as an image
    quarter_head: 0.0     # a run of up to a quarter of them, at the start
    quarter_tail: 0.0     # at the end
    quarter_head_tail: 0.0  # at both ends
    quarter_random: 0.0   # anywhere
    v2v_head: 0.0         # the first half
    v2v_tail: 0.0         # the second half
    other: 0.0            # a run of any length, from either end
    interpolate: 0.0      # every second one
    random: 0.0           # each, with one probability drawn from 0.1 to 0.9
    v2v_head_noisy: 0.0   # as v2v_head, but degraded
    other_noisy: 0.0      # as other, but degraded
    none: 0.0             # another name for identity
    i2v: 0.0              # for image_head
    i2v_head: 0.0         # for image_head
    i2v_tail: 0.0         # for image_tail
    i2v_loop: 0.0         # for image_head_tail
    intepolate: 0.0       # for interpolate, as Open-Sora spells it
  degradations:           # of the frames that the two _noisy masks give; they stack
    variants: 2           # degraded copies of each window that extract stores, for the first three
    downsample_spatial:
      probability: 0.5    # that a copy is shrunk and enlarged again
      strength: [2, 4]    # the lowest and highest factor: 2, 4 or 8
    downsample_temporal:
      probability: 0.5    # that it keeps every Nth frame, and repeats it
      strength: [2, 4]    # the lowest and highest N: 2, 4 or 8
    gaussian_pixel:
      probability: 0.5    # that its pixels become (1 - s) * x + s * noise
      strength: [0.02, 0.2]  # the lowest and highest s
    gaussian_feature:
      probability: 0.5    # the same for its latents, drawn afresh in training
      strength: [0.02, 0.2]  # the lowest and highest s
  run_tag: ""             # change it to train afresh with the same settings
  init_from: null         # start from an earlier run (its key, or a run, checkpoint or weights folder), or a LoRA file
  init_optimizer: false   # also take that run's optimizer state
  init_ema: false         # also take its moving average

buckets:
  table:                  # a clip takes the largest row that it fills; rows with 1 frame hold images
    # resolution: side of a square of the same area. frames: 4k+1, or 8k+1 for CogVideoX.
    # batch_size: samples in a micro-batch.
    # keep_prob: chance, each epoch, that a clip stays here rather than fall to its next row.
    - {resolution: 64, frames: 9, batch_size: 8, keep_prob: 1.0}
    - {resolution: 64, frames: 1, batch_size: 8, keep_prob: 1.0}
  fps: 8                  # clips are resampled to this rate, and samples play at it; Wan uses 16
  frame_interval: null    # take every Nth frame instead of resampling to fps
  max_windows: 4          # samples that a long clip may give, spread over its length
  aspect_ratios: ["1:1", "4:3", "3:4", "16:9", "9:16"]  # width:height; a clip takes the nearest

curate:
  holdout: 0.1            # share of source videos kept out of training to measure the loss
  enabled: true           # false keeps every readable file whole; docs/curation.md explains the rest
  split_scenes: true      # make each scene a clip of its own
  cut_threshold: 3.0      # how many times more a frame must change than its neighbours, to be a cut
  min_seconds: 0.2        # shorter pieces between cuts are dropped
  drop_transitions: auto  # split scenes at fades, dissolves and wipes too; auto decodes no file again for that
  crop_bars: true         # crop black bars
  min_bar: 0.01           # thinner ones stay; a share of the picture's side
  drop_static: true       # drop videos in which nothing moves
  min_motion: 0.001       # the share of the picture that must change
  drop_blurred: true      # drop clips without any sharp edge
  min_sharpness: 0.1      # 0 is a smooth wash, and about 1 is sharp
  drop_dark: true         # drop clips that are dark all over
  min_highlights: 0.1     # the level that their brightest parts must reach, from 0 to 1
  drop_bright: true       # drop clips that are white all over
  max_shadows: 0.92       # the level that their darkest parts must get down to
  find_duplicates: true   # find re-encoded and resized copies, and keep them on one side of the split
  duplicate_distance: 4.0 # how unlike two copies may be, in 8-bit levels
  drop_duplicates: same_caption  # which copies are dropped, beside the largest: same_caption, all or none

evaluate:
  prompts: auto           # a list of texts; auto takes the demo's own, or four of your captions
  samples_per_prompt: 2   # 0 makes no samples
  clips_per_mask: 2       # held-out clips that each trained mask is sampled on
  base_samples: 4         # samples that the untrained model draws too, from the same noise
  steps: 20               # denoising steps per sample
  guidance: auto          # 1 turns guidance off; auto is 5 for Wan, 6 for CogVideoX and 2 for scratch
  negative_prompt: ""     # what guidance steers away from
  frames: null            # frames in a sample; null takes those of the fullest bucket
  height: null            # likewise, in pixels
  width: null             # likewise, in pixels
  loss_timesteps: 8       # noise levels at which the held-out loss is measured
  loss_samples: 64        # the most held-out samples that it is measured on

runtime:                  # where and how fast, never what: editing these reruns nothing
  processes: auto         # one per device, over all nodes; auto takes every free GPU that can be used, or one CPU
  plugin: auto            # auto, single, ddp, fsdp2, zero1, zero2, zero1-seq or zero2-seq; see docs/scaling.md
  sp_size: 1              # devices that share one sequence; above 1 is for the -seq plugins
  nodes: auto             # a list of hosts to reach by ssh; auto is this machine, or the nodes of its Slurm job
  zero:
    reduce_bucket_size: 20000000  # gradient values that are sent at once
    overlap_communication: true   # on a GPU, send them while the backward pass goes on
  store: data/store       # folder for latents, embeddings and checkpoints
  checkpoint_every: 500   # in steps
  keep_checkpoints: 2     # the newest are kept, and so are the best and the last of a finished run
  evaluate_every: 500     # steps between checkpoints that get a held-out loss, to find the best; or null
  sample_every: 500       # steps between samples during training; or null
  sample_count: 2         # how many: one for each of the first prompts of evaluate
  tensorboard: false      # also log to TensorBoard
  wandb: false            # also log to Weights & Biases
  export_every: null      # steps between ready LoRA files, which are never deleted; or null
  max_batch: null         # split larger micro-batches into pieces of this size, to save memory
  tuned: auto             # auto compiles where that repays its time; true always; false runs stock diffusers
  memory_gib: auto        # the most of each device that the three below plan with; auto is all that is free; see docs/memory.md
  activation_checkpointing: auto  # recompute activations: auto as little as fits each bucket, true in every block, false
  offload_activations: auto  # move what the blocks keep to the host: auto as little as fits, true all, false none
  swap_blocks: auto       # blocks whose frozen weights wait on the host; auto is as few as fit
  workers: auto           # processes that decode, in scan and curate, and per device in extract
  retry_failed: false     # read again the files that failed to decode before

seed: 0                   # training's randomness: first weights, order, noise, timesteps, dropout

extract:
  precision: auto         # of the VAE and text encoder: auto, fp32 or bf16; auto is bf16 on a GPU that has it
  tile: null              # encode larger frames in tiles of this side, such as 512: less memory, and lossy

preview:
  count: 4                # clips shown beside their reconstructions

export:
  weights: auto           # raw or ema, for evaluation and export alike; auto takes ema if there is one
  merged: false           # with a LoRA, also write the transformer with the LoRA merged in
