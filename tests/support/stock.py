"""Stock diffusers pipelines, and what they feed their transformers."""

import inspect
import re
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import diffusers
import torch
from PIL import Image
from safetensors.torch import load_file

from pipeline_lib.inference.denoise import draws_for
from pipeline_lib.models.registry import open_family
from pipeline_lib.randomness import Purpose
from tests.support.footage import noise_frames, write_video

# ComfyUI's own CogVideoX model, for which diffusers has no converter.
COGVIDEOX_LAYERS = {"q": "attn1.to_q", "k": "attn1.to_k", "v": "attn1.to_v", "attn_out": "attn1.to_out.0"}
COGVIDEOX_LAYERS |= {"ff_proj": "ff.net.0.proj", "ff_out": "ff.net.2"}


@contextmanager
def fed_to(transformer):
    """A list that gets each call's inputs by name, with the rotary tables where the model makes its own."""
    calls, signature = [], inspect.signature(transformer.forward)

    def record(module, arguments, named):
        inputs = signature.bind(*arguments, **named).arguments
        calls.append({name: each for name, each in inputs.items() if each is not None and name != "return_dict"})

    with ExitStack() as hooks:
        hooks.enter_context(transformer.register_forward_pre_hook(record, with_kwargs=True))
        if hasattr(transformer, "rope"):
            hooks.enter_context(transformer.rope.register_forward_hook(lambda *seen: calls[-1].update(rope=seen[2])))
        yield calls


class Stock:
    def __init__(self, project, with_image, pipeline=None):
        self._project, self._with_image = project, with_image
        self._is_wan = project.model.spec.family != "cogvideox"
        self.pipeline = pipeline or diffusers.DiffusionPipeline.from_pretrained(project.params.model.name)
        if with_image and type(self.pipeline) is diffusers.WanPipeline:
            self.pipeline = diffusers.WanImageToVideoPipeline(**self.pipeline.components, expand_timesteps=True)
        self.pipeline.set_progress_bar_config(disable=True)

    @property
    def expert(self):
        return self.pipeline.transformer_2 if self._second else self.pipeline.transformer

    @property
    def _second(self):
        return self._project.params.model.expert == "low_noise"

    def posterior(self, frames):
        video = self.pipeline.video_processor.preprocess_video([Image.fromarray(each) for each in frames])
        return self.pipeline.vae.encode(video).latent_dist

    def one_step(self, prompt, frames, latents, ending_at):
        """What its first transformer is fed from these latents, and its VAE if the step ended at those others."""
        vae, ending = self.pipeline.vae, {"latents": self._turned(ending_at)}
        with fed_to(self.pipeline.transformer) as calls, patch.object(vae, "decode", wraps=vae.decode) as decode:
            options = {"num_inference_steps": 1, "guidance_scale": 1, "callback_on_step_end": lambda *_: ending}
            self._call(prompt, frames.shape[:3], frames[0], latents, **options)
        return calls[0], decode.call_args.args[0]

    def sample(self, request, image, **more):
        """From the noise that `evaluate` takes."""
        draws, spec = draws_for(request.prompt, request.take), self._project.model.spec
        noise = torch.from_numpy(draws.normal(Purpose.GENERATION, spec.latent_shape(*request.shape)))[None]
        generator = torch.Generator().manual_seed(int(draws.rng(Purpose.SAMPLING).integers(2**32)))
        options = {"num_inference_steps": self._project.params.evaluate.steps, "generator": generator} | more
        if spec.family == "scratch":
            options |= {"guidance_scale": spec.guidance, "max_sequence_length": spec.text_length}
        return self._turned(self._call(request.prompt, request.shape, image, noise, output_type="latent", **options))

    def load_comfyui_lora(self, file):
        if self._is_wan:
            return self.pipeline.load_lora_weights(
                file.parent, weight_name=file.name, load_into_transformer_2=self._second
            )

        def renamed(match):
            return f"transformer.transformer_blocks.{match[1]}.{COGVIDEOX_LAYERS[match[2]]}"

        pattern = r"diffusion_model\.blocks\.(\d+)\.(\w+)"
        return self.pipeline.load_lora_weights(
            {re.sub(pattern, renamed, key): each for key, each in load_file(file).items()}
        )

    def _call(self, prompt, shape, image, latents, **options):
        options |= dict(zip(("num_frames", "height", "width"), shape, strict=True))
        options |= {"image": Image.fromarray(image)} if self._with_image else {}
        return self.pipeline(prompt=prompt, latents=self._turned(latents), **options).frames

    def _turned(self, latents):
        return latents if self._is_wan else latents.transpose(1, 2)


def pictures(frames):
    return [Image.fromarray(each) for each in frames]


def run_card(folder, frames=17):
    """The names that an export's model card leaves, when its snippet has run in the working folder."""
    snippet = re.search(r"```python\n(.*?)\n```", (folder / "README.md").read_text(), re.DOTALL)[1]
    Image.new("RGB", (48, 32)).save("first.png")
    write_video(Path("control.mp4"), noise_frames(0, frames, 64, 96))
    names = {}
    quick = snippet.replace("pipeline.to(device)(", "pipeline.to(device)(num_inference_steps=2, ")
    # LTX-2's pipeline perturbs block 28 unless it is told otherwise.
    quick = quick.replace("frame_rate=", "spatio_temporal_guidance_blocks=[1], frame_rate=")
    exec(quick.replace("THIS_FOLDER", str(folder)), names)
    return names


@torch.no_grad()
def stock_sample(project, pipeline, request, references=0, **options):
    """The normalised latents of a pipeline that takes sound or a control, from the noise that `evaluate` takes."""
    draws, spec = draws_for(request.prompt, request.take), project.model.spec
    channels, frames, *size = spec.latent_shape(*request.shape)
    noise = {"video": draws.normal(Purpose.GENERATION, (channels, references + frames, *size))}
    if spec.audio:
        noise["audio"] = draws.normal(Purpose.AUDIO_GENERATION, spec.audio_shape(request.shape[0]))
    options |= dict(zip(("num_frames", "height", "width"), request.shape, strict=True))
    options |= {"prompt": request.prompt, "num_inference_steps": project.params.evaluate.steps}
    options |= {"max_sequence_length": spec.text_length}
    pipeline.set_progress_bar_config(disable=True)
    noise = {name: torch.from_numpy(each)[None] for name, each in noise.items()}
    family = open_family(project.model)
    if "image" in options:  # Given latents, LTX-2's pipeline takes their first frame for the image's.
        noise["video"][:, :, :1] = family.stock_latent(
            pipeline, pipeline.video_processor.preprocess_video([options["image"]])
        )
    return family.stock_sample(pipeline, noise, options)
