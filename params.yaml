# Every key, the most used first. These values run the demo; `reelmill init --preset` writes those for a real model.
# A key that is left out takes its default, which is shown here unless its comment says otherwise. `train:` must stay.
# The docs/ that are named here are in Reelmill's repository.

data:
  source: demo            # demo, or a list of folders, manifests, tars, globs and URLs; see docs/datasets.md
  repeats: 1              # repeats per epoch (num_repeats): one number, or a list with one per source
  weights: 1              # how often each source's clips are drawn, relative to the others': a list, such as [1, 0.25]
  filters: []             # rules on a manifest's own columns that a clip must meet, such as ["aesthetic >= 4.5"]
  columns:                # column names in a manifest; null detects the usual names
    media: null           # the column with the file's path
    caption: null         # the column with its caption, or a list of captions
    start: null           # the column with the clip's start in the file: seconds, or h:mm:ss.s
    end: null             # the column with its end
    control: null         # the column with its control video; see docs/control.md for these four
    mask: null            # the column with its mask, which is white where the model is to generate
    reference: null       # the column with its reference image, or a list of them
    loss_mask: null       # the column with its loss mask
  folders:                # folders of files that are named like their clips, such as ../depth; null tries the usual names
    control: null         # the folder of control videos, within or beside a clip's own
    mask: null            # the folder of masks
    reference: null       # the folder of reference images
    loss_mask: null       # the folder of loss masks
  encoding: null          # of captions and manifests that are not Unicode, such as cp932; null assumes cp1252
  default_caption: null   # caption for files that have none; null leaves them to caption.model, or else skips them
  require_captions: false # true makes a file without a caption an error
  trigger: ""             # trigger word, put before every caption that lacks it
  regularization: []      # those of data.source that are regularization data: no trigger word, and not held out
  caption_per_line: false # true treats each line as a separate caption; one is picked each epoch
  seed: 0                 # seeds the validation split and the cached degradations

model:
  name: scratch           # scratch, a Wan, LTX-2 or CogVideoX diffusers folder or hub id, or another package's family
  revision: null          # a hub model's commit, branch or tag; null takes main. models.lock then holds the commit
  expert: auto            # which transformer of Wan 2.2 A14B to train: both, high_noise or low_noise; auto is high_noise
  text_length: auto       # caption length in tokens (max_sequence_length); auto is the model's own
  files:                  # ComfyUI's .safetensors files; each replaces that component of a Wan model.name
    transformer: null     # from models/diffusion_models; for Wan 2.2 A14B, the high-noise expert
    transformer_2: null   # the low-noise expert of Wan 2.2 A14B
    vae: null             # from models/vae
    text_encoder: null    # from models/text_encoders
    image_encoder: null   # from models/clip_vision, for Wan 2.1 image-to-video
  scratch:                # the model to train from scratch; read only when name is scratch
    vae: builtin-16       # the folder or hub id of an image, Wan or CogVideoX VAE, or of a pipeline.
                          # Two need no download: builtin (the default), and the sharper builtin-16
    text_encoder: builtin # builtin, or the folder or hub id of a T5, UMT5 or CLIP text model, or of a pipeline
    layers: 3             # transformer blocks
    heads: 8              # attention heads
    head_dim: 12          # width of each head; must be even
    ffn_dim: 256          # width of the feed-forward layers
    init: local           # the first weights: pytorch (the default), or local, which learns sooner

train:
  method: full            # lora, or full to train every weight
  steps: 1100             # optimizer steps, not epochs (1500 by default); a constant schedule lets you raise it later
  batches_per_step: 2     # gradient accumulation: the micro-batches in one step.
                          # The effective batch size is this times a bucket's batch_size.
                          # It is counted over all GPUs, and must be at least runtime.processes / runtime.sp_size
  optimizer:
    name: muon            # adamw (the default), adam, adam8bit, adamw8bit, prodigy or muon
    lr: 0.01              # peak learning rate (0.002 by default); for Wan try 1e-4 (lora) or 1e-5 (full); 1 for prodigy
    betas: [0.85, 0.99]   # decay rates of the two moments (0.9 and 0.99 by default); the first is Muon's momentum
    eps: 1.0e-8           # Adam's epsilon, added to the denominator
    weight_decay: 0.0     # adam adds it to the gradient, adamw and muon decouple it; biases and norms get none
    prodigy:              # read only when name is prodigy
      beta3: null         # decay of the step size's statistics; null is the square root of the second beta
      decouple: true      # decoupled weight decay, as in adamw
      use_bias_correction: false  # Adam's bias correction
      safeguard_warmup: false     # stop warmup from inflating the step size
      d0: 1.0e-6          # the initial step size
      d_coef: 1.0         # multiplies the estimated step size; tune this, not lr
      growth_rate: null   # the largest factor by which it may grow in a step, such as 1.02; null is no limit
      slice_p: 1          # estimate from every Nth weight, to save memory; above 1 needs single or DDP
  lora:
    rank: 32              # LoRA rank (network_dim)
    alpha: 32             # LoRA alpha (network_alpha); the adapter is scaled by alpha / rank
    targets: [to_q, to_k, to_v, to_out.0]  # target modules, by suffix, with * for any text; feed-forward is net.0.proj, net.2
  schedule:
    name: constant        # learning rate schedule: constant, or linear or cosine decay towards 0 at train.steps
    warmup_steps: 15      # steps over which the learning rate rises from 0 (50 by default)
  precision: auto         # mixed precision: auto, fp32, bf16 or fp16; auto is bf16 on a GPU that has it, fp32 on a CPU
  tf32: true              # allow TF32 for fp32 matmuls on a GPU
  fp8: false              # quantise the frozen base weights of a LoRA to fp8: half the VRAM, and slightly lossy
  loss_scale: 65536       # initial loss scale for fp16; it halves on overflow
  max_grad_norm: 1.0      # gradient clipping, by global norm; 0 turns it off
  caption_dropout: 0.1    # share of samples that get the empty caption, which classifier-free guidance (CFG) needs
  timesteps:
    distribution: logit_normal  # timestep sampling: uniform (the default) or logit_normal
    shift: 3.5            # flow shift; above 1 favours noisier timesteps; auto (the default) is the model's own
    shift_tokens: 48      # the tokens of a sample at which shift holds; it then follows their square root in each bucket.
                          # With null (the default), all buckets have the same shift
    uniform_share: 0.0    # the share of samples whose noise level is uniform instead, with no shift
  loss: null              # a custom loss function, as module:function; null is the built-in one; see docs/extending.md
  ema:
    enabled: true         # keep an exponential moving average (EMA) of the trained weights
    decay: 0.9999         # EMA decay; it warms up to this value, so that short runs benefit too
  masks:                  # the probability of each choice of conditioning frames; see docs/conditioning.md
    identity: 1.0         # no conditioning frames (text-to-video); it takes the remaining probability
    image_head: 0.0       # the first frame, as an image (image-to-video)
    image_tail: 0.0       # the last frame, as an image
    image_head_tail: 0.0  # the first and the last frame
    image_random: 0.0     # any one frame, as an image
    quarter_head: 0.0     # up to a quarter of the latent frames, at the start
    quarter_tail: 0.0     # up to a quarter, at the end
    quarter_head_tail: 0.0  # up to a quarter, at both ends
    quarter_random: 0.0   # up to a quarter, consecutive, anywhere
    v2v_head: 0.0         # the first half (video extension)
    v2v_tail: 0.0         # the second half
    other: 0.0            # a span of any length, from either end
    interpolate: 0.0      # every second latent frame
    random: 0.0           # each latent frame independently, with one probability sampled from 0.1 to 0.9
    v2v_head_noisy: 0.0   # as v2v_head, but degraded
    other_noisy: 0.0      # as other, but degraded
    none: 0.0             # alias of identity
    i2v: 0.0              # alias of image_head
    i2v_head: 0.0         # alias of image_head
    i2v_tail: 0.0         # alias of image_tail
    i2v_loop: 0.0         # alias of image_head_tail
    intepolate: 0.0       # alias of interpolate, as Open-Sora spells it
  degradations:           # augmentations of the conditioning frames under the two _noisy masks; several may apply
    variants: 2           # degraded copies that extract caches per window, for the first three degradations
    downsample_spatial:
      probability: 0.5    # chance that a copy is downscaled and upscaled again
      strength: [2, 4]    # the lowest and highest factor: 2, 4 or 8
    downsample_temporal:
      probability: 0.5    # chance that a copy keeps only every Nth frame, and repeats it
      strength: [2, 4]    # the lowest and highest N: 2, 4 or 8
    gaussian_pixel:
      probability: 0.5    # chance that a copy's pixels become (1 - s) * x + s * noise
      strength: [0.02, 0.2]  # the lowest and highest s
    gaussian_feature:
      probability: 0.5    # chance of the same on the latents, with new noise each time in training
      strength: [0.02, 0.2]  # the lowest and highest s
  control:                # for Wan VACE and LTX-2: the probability of each kind of control video; see docs/control.md
    file: 0.0             # the clip's own control video or mask; a clip that has neither is left out
    edges: 0.0            # its Canny edges
    grey: 0.0             # the clip without colour
    blur: 0.0             # the clip, blurred
    holes: 0.0            # the clip with random boxes cut out, for inpainting
    variants: 2           # draws that extract caches per window, of the holes and of VACE's random frame masks
    references: 0         # the most reference images that a clip is given; for Wan VACE
  loss_mask:
    enabled: false        # weight each clip's loss by its mask: white counts, black does not; for any model
    floor: 0.0            # the weight of black
  phases: []              # parts of the run, each with its own steps, buckets, sources, masks and lr; see docs/phases.md
  run_tag: ""             # change it to retrain with the same settings
  init_from: null         # start from an earlier run (its key, or a run, checkpoint or weights folder), or a LoRA file
  init_optimizer: false   # also load that run's optimizer state
  init_ema: false         # also load that run's EMA
  init_step: false        # also count on from that run's step, with its curves; `reelmill continue` sets these four

buckets:
  table:                  # a clip takes the largest row that it fills; rows with 1 frame hold images
    # resolution: side of a square of the same area. frames: 4k+1, or 8k+1 for CogVideoX and LTX-2.
    # batch_size: samples (training examples) in a micro-batch.
    # keep_prob: chance, each epoch, that a clip stays in this row instead of moving down to the next that it fits.
    - {resolution: 64, frames: 9, batch_size: 8, keep_prob: 1.0}
    - {resolution: 64, frames: 1, batch_size: 8, keep_prob: 1.0}
  fps: 8                  # target frame rate: clips are resampled to it, and generated videos play at it; Wan uses 16
  frame_interval: null    # take every Nth frame instead of resampling to fps
  max_windows: 4          # the most samples to take from one long clip, spread over its length
  aspect_ratios: ["1:1", "4:3", "3:4", "16:9", "9:16"]  # aspect ratio buckets, as width:height

curate:
  holdout: 0.1            # the validation split: the share of source files that are kept out of training
  max_holdout: null       # the most files to keep out, however many that share comes to; null is no limit
  enabled: true           # false keeps every readable file whole; docs/curation.md explains the keys below
  split_scenes: true      # scene detection: make each scene a separate clip
  cut_threshold: 3.0      # a cut is a frame that changes this many times as much as its neighbours
  min_seconds: 0.2        # shorter pieces between cuts are dropped
  drop_transitions: auto  # also split at fades, dissolves and wipes; auto skips files that release 1 measured
  crop_bars: true         # crop black bars (letterboxing)
  min_bar: 0.01           # the thinnest bar to crop, as a share of the frame's height or width
  drop_static: true       # drop videos in which nothing moves
  min_motion: 0.001       # the share of the frame that must change
  drop_blurred: true      # drop clips without any sharp edge
  min_sharpness: 0.1      # the sharpness that a clip must reach: 0 has no edges, and about 1 is sharp
  drop_dark: true         # drop clips that are dark all over
  min_highlights: 0.1     # the level that a clip's brightest pixels must reach, from 0 to 1
  drop_bright: true       # drop clips that are white all over
  max_shadows: 0.92       # the level that a clip's darkest pixels must not exceed, from 0 to 1
  find_duplicates: true   # find re-encoded and resized copies, and keep them on one side of the validation split
  duplicate_distance: 4.0 # how much two copies may differ, in 8-bit levels
  drop_duplicates: same_caption  # which copies to drop, keeping the largest: same_caption, all or none

caption:                  # automatic captions; see docs/captions.md
  model: null             # the vision-language model for clips without a caption: a hub id or folder; null is off
  url: null               # an OpenAI-compatible server that has this model, and is sent the frames; null runs it here
  prompt: auto            # what the model is asked; auto asks for the style that model.name was trained on
  replace_shared: false   # also caption the scenes that would share one caption of their file
  fps: 2                  # frames a second that the model is shown
  max_images: 16          # the most frames, spread over a longer clip
  resolution: 512         # frames are shrunk to the area of a square of this side
  max_tokens: 512         # an answer that is longer counts as cut off
  concurrency: 8          # requests to the server at once
  timeout: 300            # seconds that a request may take
  retries: 5              # how often one is sent again, with backoff, after a time-out, a rate limit or an outage

evaluate:
  prompts: auto           # validation prompts, as a list; auto takes the demo's own, or four of your captions
  samples_per_prompt: 2   # videos to generate for each prompt; 0 generates none
  clips_per_mask: 2       # validation clips to generate a video from, for each trained mask and control
  base_samples: 4         # how many of the videos the base model also generates, from the same noise
  steps: 20               # inference (denoising) steps per video
  guidance: auto          # the CFG scale; 1 turns CFG off; auto is 5 for Wan, 6 for CogVideoX, 3 for LTX-2, 2 for scratch
  guidance_2: null        # the CFG scale of Wan 2.2 A14B's low-noise expert; null is evaluate.guidance
  shift: auto             # the sampler's flow shift; auto is that of the model's own scheduler
  negative_prompt: ""     # the negative prompt for CFG
  frames: null            # frames in a generated video; null takes the value of the fullest bucket
  height: null            # its height in pixels; null takes the value of the fullest bucket
  width: null             # its width in pixels; null takes the value of the fullest bucket
  loss_timesteps: 8       # noise levels at which the validation loss is measured
  loss_samples: 64        # the most validation samples to measure it on, and the scores too
  encoder: null           # the image encoder that scores the videos, such as facebook/dinov2-small; null is off.
                          # See docs/quality.md
  nearest_clips: 256      # the most training samples to search for each video's nearest; 0 searches none
  copy_threshold: 0.9     # the similarity to a training clip from which a video counts as a near copy

runtime:                  # hardware, speed and logging: these do not change the model, and editing them reruns nothing
  processes: auto         # world size: one per GPU, over all nodes; auto takes every free GPU it can use, or one CPU
  plugin: auto            # the parallel strategy: auto, single, ddp, fsdp2, zero1 or zero2; see docs/scaling.md.
                          # Adding -seq to one of the last four makes it require an sp_size above 1
  sp_size: 1              # Ulysses sequence parallelism: GPUs that share one sample; for any plugin but single
  nodes: auto             # auto (this machine, or its Slurm job's nodes), ray, or a list of hosts to reach by ssh
  zero:
    reduce_bucket_size: 20000000  # ZeRO's communication bucket, in gradient elements
    overlap_communication: true   # on a GPU, overlap gradient reduction with the backward pass
  store: data/store       # the cache folder, for latents, text embeddings and checkpoints
  checkpoint_every: 500   # steps between checkpoints
  keep_checkpoints: 2     # how many of the newest to keep; the best and a finished run's last are kept too
  evaluate_every: 500     # steps between validation losses, each with a checkpoint; null turns them off
  sample_every: 500       # steps between validation videos during training; null turns them off
  sample_count: 2         # how many videos each time: one for each of the first evaluate.prompts
  keep_sampled_weights: auto  # keep each such step's weights, for `reelmill export`; auto does if all fit in 32 GiB
  tensorboard: false      # also log to TensorBoard
  wandb: false            # also log to Weights & Biases
  export_every: null      # steps between LoRA snapshots, which are never deleted; null turns them off
  max_batch: null         # the most samples in one forward pass; larger micro-batches are split, to save VRAM
  tuned: auto             # torch.compile and the fast VAE encoder: auto compiles only large jobs; true, all.
                          # With false, upstream diffusers runs unmodified
  memory_gib: auto        # VRAM per GPU for the next three keys to plan with; auto is all that is free.
                          # See docs/memory.md
  activation_checkpointing: auto  # gradient checkpointing: auto in as few blocks as fits, true in all, or false
  offload_activations: auto  # offload activations to the CPU: auto as few as fits, true all, false none
  swap_blocks: auto       # block swap: blocks whose frozen weights are offloaded to the CPU; auto is as few as fits
  workers: auto           # video decoding processes: in total for scan and curate, and per GPU for extract
  retry_failed: false     # try again the files that failed to decode before

seed: 0                   # seeds training: initial weights, data order, noise, timesteps and dropout

extract:
  precision: auto         # dtype of the VAE and text encoder: auto, fp32 or bf16; auto is bf16 on a GPU that has it
  tile: null              # VAE tiling: encode larger frames in tiles of this size, such as 512; less VRAM, but lossy

preview:
  count: 4                # clips to show beside their VAE reconstructions

export:
  weights: auto           # raw or ema, for both evaluation and export; auto takes the EMA if there is one
  merged: false           # with a LoRA, also write the transformer with the LoRA merged in
  inference_defaults: false  # make evaluate's guidance, shift and negative prompt those of `reelmill generate`

custom: {}                # your own keys, which the train.loss function reads and `dvc exp run -S` can sweep
