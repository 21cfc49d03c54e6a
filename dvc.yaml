# `prepare` writes one stamp per stage, holding that stage's params and a hash of its code, and each stage
# depends on its own. `scan` and `extract` always run, since they track the footage and the store themselves;
# when nothing has changed they write the same bytes, and what follows is skipped.
stages:
  prepare:
    desc: Check params.yaml, and fingerprint each stage's params and code
    cmd: python -m stages.prepare
    always_changed: true
    params:
      - params.yaml:  # all of it, so that `dvc status` shows any edit
    outs: [data/stamps]
  scan:
    desc: Find, hash and probe the footage
    cmd: python -m stages.scan
    always_changed: true
    deps: [data/stamps/scan.json]
    outs: [data/files.parquet, outputs/scan.json]
  curate:
    desc: Split scenes, crop and filter, choose the validation split, and apply edits.csv
    cmd: python -m stages.curate
    deps: [data/stamps/curate.json, data/files.parquet]
    outs: [data/clips.parquet, outputs/metrics/curate.json]
  caption:
    desc: Caption the clips that have no caption, if caption.model is set
    cmd: python -m stages.caption
    deps: [data/stamps/caption.json, data/clips.parquet]
    outs: [data/captioned.parquet]
  plan:
    desc: List the training samples and the buckets that each can use
    cmd: python -m stages.plan
    deps: [data/stamps/plan.json, data/captioned.parquet]
    outs: [data/samples.parquet, outputs/plan.json, outputs/metrics/plan.json]
  extract:
    desc: Cache the VAE latents and text embeddings that are missing
    cmd: python -m stages.extract
    always_changed: true
    deps: [data/stamps/extract.json, data/samples.parquet]
    outs: [data/latents.parquet, data/model.json]
  preview:
    desc: Show source clips beside their VAE reconstructions
    cmd: python -m stages.preview
    deps: [data/stamps/preview.json, data/latents.parquet, data/model.json]
    outs: [outputs/preview, outputs/metrics/preview.json]
  buckets:
    desc: Count an epoch's samples, batches and tokens by bucket
    cmd: python -m stages.buckets
    deps: [data/stamps/buckets.json, data/latents.parquet]
    outs: [outputs/buckets.json, outputs/plots]
  train:
    desc: Train, or resume from the last checkpoint
    cmd: python -m stages.train
    deps: [data/stamps/train.json, data/latents.parquet, data/model.json, outputs/buckets.json]
    # So that `dvc repro -s`, which skips `prepare`, sees an edit here. Other sections are not listed, because
    # DVC would then refuse a params.yaml that leaves them out.
    params: [train]
    # No stage depends on outputs/progress, since it holds this machine's timings. The report shows it.
    outs: [outputs/train/weights, outputs/train/log.csv, outputs/progress, outputs/metrics/train.json]
  evaluate:
    desc: Measure the validation loss, generate videos, and score them
    cmd: python -m stages.evaluate
    deps: [data/stamps/evaluate.json, data/latents.parquet, data/model.json, outputs/train/weights]
    outs: [outputs/eval, outputs/metrics/evaluate.json]
  export:
    desc: Export the model or LoRA, and verify it with upstream diffusers
    cmd: python -m stages.export
    deps: [data/stamps/export.json, data/latents.parquet, data/model.json, outputs/train/weights]
    outs: [outputs/model]
  report:
    desc: Write the headline metrics and the report
    cmd: python -m stages.report
    deps:
      - data/stamps/report.json
      - data/files.parquet
      - data/captioned.parquet
      - data/latents.parquet
      - outputs/scan.json
      - outputs/plan.json
      - outputs/buckets.json
      - outputs/plots
      - outputs/preview
      - outputs/train/log.csv
      - outputs/eval
      - outputs/model
    outs: [outputs/report.html, outputs/metrics.json]

params: [params.yaml]
# The headline metrics, and each stage's own for the experiments that stop before `report`.
metrics: [outputs/metrics.json, outputs/metrics]
plots:
  - Training loss:
      x: step
      y: {outputs/train/log.csv: loss}
  - Validation loss:
      x: step
      y: {outputs/progress/held_out.csv: loss}
  - Gradient norm:
      x: step
      y: {outputs/train/log.csv: grad_norm}
  - Validation loss by noise level:
      x: sigma
      y: {outputs/eval/loss_by_noise.csv: [base, trained]}
      y_label: loss
  - outputs/eval/samples.gif
  - outputs/progress/samples.gif
  - outputs/plots
