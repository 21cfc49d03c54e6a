"""What other trainers call our keys, so that an error can point from their name to ours.

The names are those of diffusers' scripts, accelerate, musubi-tuner, diffusion-pipe and Open-Sora. None is accepted.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Equivalent(NamedTuple):
    """Our key for a setting of another trainer."""

    key: str
    names: str  # theirs, between spaces; `parent.name` where the name alone says too little
    note: str = ""  # how ours differs


EQUIVALENTS = (
    # Data
    Equivalent(
        "data.source",
        "dataset datasets dataset_name dataset_config data_path data_root train_data_dir instance_data_root "
        "instance_data_dir video_directory image_directory video_jsonl_file image_jsonl_file directory",
    ),
    Equivalent("data.repeats", "num_repeats dataset_repeats"),
    Equivalent("data.columns.media", "video_column image_column"),
    Equivalent("data.columns.caption", "caption_column"),
    Equivalent("data.default_caption", "instance_prompt class_tokens"),
    Equivalent("data.trigger", "id_token caption_prefix trigger_word"),
    Equivalent("curate.holdout", "validation_split val_split test_size eval_datasets", "a share of the source videos"),
    Equivalent(
        "buckets.table",
        "bucket_config enable_bucket resolutions size_buckets video_resolution_buckets",
        "with a row for each resolution and number of frames",
    ),
    Equivalent("buckets.table.frames", "target_frames frame_buckets max_num_frames max_frames", "in each row"),
    Equivalent(
        "buckets.table.batch_size",
        "train_batch_size per_device_train_batch_size micro_batch_size micro_batch_size_per_gpu",
        "the samples in a micro-batch, in each row",
    ),
    Equivalent("buckets.aspect_ratios", "ar_buckets enable_ar_bucket num_ar_buckets min_ar max_ar"),
    Equivalent("buckets.fps", "target_fps frame_rate fps_max"),
    Equivalent("buckets.max_windows", "frame_extraction frame_sample video_clip_mode"),
    # Model
    Equivalent("model.name", "pretrained_model_name_or_path from_pretrained ckpt_path diffusers_path task model.type"),
    Equivalent("model.files.transformer", "dit transformer_path"),
    Equivalent("model.files.vae", "vae_path"),
    Equivalent("model.files.text_encoder", "t5 llm_path text_encoder_path"),
    Equivalent("model.text_length", "max_sequence_length model_max_length"),
    Equivalent("train.method", "training_type network_module adapter.type", "which is lora or full"),
    Equivalent("train.lora", "adapter", "with train.method: lora"),
    Equivalent("train.lora.rank", "network_dim lora_rank lora_r lora.r lora.dim"),
    Equivalent("train.lora.alpha", "network_alpha lora_alpha"),
    Equivalent("train.lora.targets", "target_modules lora_target_modules lora_layers"),
    # Optimization
    Equivalent("train.steps", "max_train_steps max_steps train_steps num_train_steps total_steps"),
    Equivalent(
        "train.steps",
        "epochs num_epochs num_train_epochs max_train_epochs max_epochs",
        "which counts optimizer steps; outputs/buckets.json has steps_per_epoch",
    ),
    Equivalent(
        "train.batches_per_step",
        "gradient_accumulation_steps gradient_accumulation accumulation_steps grad_accum grad_accum_steps "
        "accumulate_grad_batches",
        "which counts micro-batches over all GPUs: accumulation steps × data-parallel GPUs",
    ),
    Equivalent("train.optimizer.name", "optimizer_type optimizer.type"),
    Equivalent("train.optimizer.name", "use_8bit_adam", "as adamw8bit"),
    Equivalent("train.optimizer", "optimizer_args optim"),
    Equivalent("train.optimizer.lr", "learning_rate unet_lr"),
    Equivalent("train.optimizer.betas", "adam_beta1 adam_beta2 beta1 beta2", "a list of both"),
    Equivalent("train.optimizer.eps", "adam_epsilon adam_eps epsilon"),
    Equivalent("train.optimizer.weight_decay", "adam_weight_decay"),
    Equivalent("train.schedule.name", "lr_scheduler lr_scheduler_type lr_schedule"),
    Equivalent("train.schedule.warmup_steps", "warmup lr_warmup_steps num_warmup_steps"),
    Equivalent("train.max_grad_norm", "grad_clip gradient_clipping clip_grad_norm gradient_clip_val"),
    Equivalent("train.precision", "mixed_precision dtype bf16 fp16", "which is auto, fp32, bf16 or fp16"),
    Equivalent("train.loss", "loss_type loss_fn loss_function", "which names a function of yours; the default is MSE"),
    Equivalent("seed", "train.seed random_seed manual_seed", "at the top of the file"),
    Equivalent("train.tf32", "allow_tf32"),
    Equivalent("train.fp8", "fp8_base fp8_scaled transformer_dtype"),
    Equivalent("train.ema.enabled", "use_ema"),
    Equivalent("train.ema.decay", "ema_decay"),
    Equivalent(
        "train.caption_dropout",
        "caption_dropout_rate caption_dropout_p proportion_empty_prompts class_dropout_prob dropout_ratio "
        "uncond_fraction",
    ),
    Equivalent("train.timesteps.shift", "discrete_flow_shift flow_shift timestep_shift"),
    Equivalent(
        "train.timesteps.distribution", "timestep_sampling timestep_sample_method weighting_scheme sample_method"
    ),
    Equivalent("train.masks", "mask_ratios mask_types condition_config"),
    Equivalent(
        "train.init_from",
        "resume resume_from_checkpoint load",
        "but only to start from another run: `dvc repro` resumes an interrupted one by itself",
    ),
    Equivalent("train.init_from", "network_weights init_from_existing"),
    # Validation and inference
    Equivalent("evaluate.prompts", "validation_prompt validation_prompts sample_prompts"),
    Equivalent("evaluate.samples_per_prompt", "num_validation_videos num_validation_images num_videos_per_prompt"),
    Equivalent("evaluate.guidance", "guidance_scale cfg cfg_scale"),
    Equivalent("evaluate.steps", "num_inference_steps inference_steps infer_steps num_sampling_steps sample_steps"),
    Equivalent("evaluate.frames", "num_frames video_length", "for generated videos; buckets.table has training's"),
    Equivalent(
        "runtime.evaluate_every",
        "validation_steps validation_epochs eval_steps eval_every eval_every_n_steps eval_every_n_epochs",
        "in steps, for the validation loss; runtime.sample_every is for validation videos",
    ),
    Equivalent("runtime.sample_every", "sample_every_n_steps sample_every_n_epochs", "in steps"),
    # Checkpoints and logs
    Equivalent(
        "runtime.checkpoint_every",
        "save_every_n_steps save_every_n_epochs save_steps checkpointing_steps ckpt_every checkpoint_every_n_epochs "
        "checkpoint_every_n_minutes",
        "in steps; runtime.export_every also writes LoRA files",
    ),
    Equivalent(
        "runtime.keep_checkpoints",
        "checkpoints_total_limit checkpointing_limit save_total_limit save_last_n_steps save_last_n_epochs "
        "keep_n_latest",
        "a number of checkpoints",
    ),
    Equivalent(
        "runtime.store",
        "output_dir outputs save_dir cache_directory",
        "for checkpoints and cached latents; results always go to the project's outputs/",
    ),
    Equivalent("runtime.tensorboard", "report_to log_with logging_dir", "or runtime.wandb"),
    Equivalent("runtime.wandb", "enable_wandb use_wandb"),
    # VRAM, speed and scale
    Equivalent("runtime.activation_checkpointing", "gradient_checkpointing grad_checkpoint grad_ckpt"),
    Equivalent("runtime.offload_activations", "gradient_checkpointing_cpu_offload activation_offloading"),
    Equivalent("runtime.swap_blocks", "blocks_to_swap block_swap cpu_offload enable_model_cpu_offload offload"),
    Equivalent("runtime.tuned", "torch_compile compile dynamo_backend", "which also picks the optimized kernels"),
    Equivalent("runtime.processes", "num_processes num_gpus nproc_per_node world_size", "over all nodes"),
    Equivalent("runtime.nodes", "num_machines nnodes num_nodes hostfile", "a list of hosts"),
    Equivalent("runtime.plugin", "distributed_type deepspeed use_deepspeed zero_stage fsdp use_fsdp fsdp_config"),
    Equivalent("runtime.sp_size", "sequence_parallel_size ulysses_degree cp_degree"),
    Equivalent(
        "runtime.workers", "num_workers dataloader_num_workers max_data_loader_n_workers", "which decode videos"
    ),
    Equivalent("extract.precision", "vae_dtype"),
    Equivalent("extract.tile", "vae_tiling enable_tiling", "a tile's side in pixels"),
)

_BY_NAME = {name: equivalent for equivalent in EQUIVALENTS for name in equivalent.names.split()}


def find_equivalent(path: Sequence[str]) -> Equivalent | None:
    """Our key for an unknown one, given with its parents. It may be spelt as a flag, such as `--learning-rate`."""
    parts = ".".join(path).lower().split(".")
    parts = [part.lstrip("-").replace("-", "_") for part in parts]
    return _BY_NAME.get(".".join(parts[-2:])) or _BY_NAME.get(parts[-1])
