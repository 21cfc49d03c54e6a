# Every key, the most used first. A key that is left out takes the value shown here; keep `train:` itself.
# As it stands this runs the demo; docs/your-footage.md has the values for Wan.

data:
  source: demo            # demo, a folder of videos and images with .txt captions, or a list of those
  default_caption: null   # text for files without a caption; null leaves them out and lists them
  seed: 0                 # decides the held-out split

model:
  name: scratch           # scratch, or the diffusers folder or hub id of a Wan 2.1 text-to-video model
  scratch:                # size of the transformer when name is scratch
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
    targets: [to_q, to_k, to_v, to_out.0]  # endings of layer names; also ffn.net.0.proj, ffn.net.2
  schedule:
    name: constant        # constant, or linear or cosine, which fall towards 0 at train.steps
    warmup_steps: 50      # the rate rises from 0 over these
  precision: auto         # auto, fp32, bf16 or fp16; auto is bf16 on a GPU that has it, fp32 on a CPU
  tf32: true              # let a GPU use TF32 for fp32 products
  loss_scale: 65536       # where fp16's loss scale starts; it halves on overflow
  max_grad_norm: 1.0      # gradients are clipped to this norm; 0 turns that off
  caption_dropout: 0.1    # share of samples that get the empty caption, which guidance needs
  timesteps:
    distribution: uniform # uniform or logit_normal
    shift: auto           # above 1 favours noisier steps; auto is the checkpoint's own, or 10 for scratch
  ema:
    enabled: true         # keep a moving average of the trained weights
    decay: 0.9999         # reached gradually, so that short runs benefit too
  masks:                  # frame mask -> probability
    identity: 1.0         # every frame is generated
  run_tag: ""             # change it to train afresh with the same settings
  init_from: null         # start from the weights of an earlier run: its key, or a run, checkpoint or weights folder
  init_optimizer: false   # also take that run's optimizer state
  init_ema: false         # also take its moving average

buckets:
  table:                  # a clip takes the largest row that it fills; rows with 1 frame hold images
    # resolution: side of a square of the same area. frames: 1, 5, 9, ... batch_size: per micro-batch.
    # keep_prob: chance, each epoch, that a clip stays here rather than fall to its next row.
    - {resolution: 64, frames: 9, batch_size: 8, keep_prob: 1.0}
    - {resolution: 64, frames: 1, batch_size: 8, keep_prob: 1.0}
  fps: 8                  # clips are resampled to this rate, and samples play at it; Wan uses 16
  frame_interval: null    # take every Nth frame instead of resampling to fps
  max_windows: 4          # samples that a long clip may give, spread over its length
  aspect_ratios: ["1:1", "4:3", "3:4", "16:9", "9:16"]  # width:height; a clip takes the nearest

curate:
  holdout: 0.1            # share of source videos kept out of training to measure the loss
  enabled: true           # false keeps every readable file whole; at present so does true

evaluate:
  prompts: auto           # a list of texts; auto takes the demo's own, or four of your captions
  samples_per_prompt: 2   # 0 makes no samples
  steps: 20               # denoising steps per sample
  guidance: auto          # 1 turns guidance off; auto is 5 for Wan and 2 for scratch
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
  max_batch: null         # split larger micro-batches into pieces of this size, to save memory
  tuned: auto             # auto compiles where that repays its time; true always; false runs stock diffusers
  activation_checkpointing: auto  # auto, true or false: recompute activations to save memory
  workers: auto           # processes that scan, and threads per device that decode
  retry_failed: false     # decode again the clips that failed before

seed: 0                   # training's randomness: first weights, order, noise, timesteps, dropout

extract:
  precision: auto         # of the VAE and text encoder: auto, fp32 or bf16; auto is bf16 on a GPU that has it

preview:
  count: 4                # clips shown beside their reconstructions

export:
  weights: auto           # raw or ema, for evaluation and export alike; auto takes ema if there is one
