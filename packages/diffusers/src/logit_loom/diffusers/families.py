"""What differs between pipelines. Tensors here have a batch axis, and pictures go from -1 to 1."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import torch

import diffusers
from logit_loom.core import InvalidInput, Unsupported
from logit_loom.diffusion import ImageTopology, Schedule

from .folder import Folder
from .levels import SCHEDULES, Betas, flow_schedule
from .tapping import Layout, Stack, blocks_of

Embedding: TypeAlias = tuple[torch.Tensor, ...]


class Family(ABC):
    topology: ImageTopology
    denoiser: Any
    text_encoder: Any = None
    layout = Layout()
    """A UNet's blocks change the shape of what passes them, and so are not sites."""

    @abstractmethod
    def __init__(self, folder: Folder) -> None: ...

    @abstractmethod
    def schedule(self, name: str | None, steps: int, width: int, height: int) -> Schedule: ...

    @abstractmethod
    def evaluate(
        self, latent: torch.Tensor, sigma: float, embedding: Embedding
    ) -> tuple[torch.Tensor, float, float]:
        """The raw output, c_skip and c_out."""

    def require_room(self, prompt: str) -> None:  # noqa: B027
        """Refuse a prompt that the encoder would cut short."""

    def embed(self, prompt: str) -> Embedding:
        return ()

    def encode(self, picture: torch.Tensor) -> torch.Tensor:
        return picture

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        return latent

    def rename_lora(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """A LoRA's tensors under diffusers' names for the layers, if it has other names."""
        return tensors


class PixelUnet(Family):
    """DDPM and DDIM: no text and no VAE."""

    def __init__(self, folder: Folder) -> None:
        self._betas = Betas(folder.scheduler())
        self.denoiser = folder.network("unet", diffusers.UNet2DModel)
        config = self.denoiser.config
        rgb = (config.in_channels, config.out_channels) == (3, 3)
        if not rgb or self.denoiser.class_embedding is not None:
            raise Unsupported(f"{folder.path} is not a UNet from RGB to RGB without class labels")
        multiple = 2 ** (len(config.block_out_channels) - 1)
        self.topology = ImageTopology(
            family="pixel UNet",
            channels=3,
            downscale=1,
            multiple=multiple,
            size=_side(config.sample_size),
            flow=False,
            text=False,
            schedules=SCHEDULES,
        )

    def schedule(self, name: str | None, steps: int, width: int, height: int) -> Schedule:
        return self._betas.schedule(name, steps)

    def evaluate(
        self, latent: torch.Tensor, sigma: float, embedding: Embedding
    ) -> tuple[torch.Tensor, float, float]:
        c_in, c_skip, c_out = self._betas.scalings(sigma)
        timestep = torch.tensor([self._betas.timestep(sigma)], device=latent.device)
        text, beside = embedding[:1], embedding[1:]
        sample = torch.cat([latent * c_in, *beside], dim=1).to(self.denoiser.dtype)
        return self.denoiser(sample, timestep, *text).sample, c_skip, c_out


class StableDiffusion(PixelUnet):
    """Versions 1 and 2: the same UNet step, in a VAE's latent space and under CLIP's text."""

    def __init__(self, folder: Folder) -> None:
        import transformers

        self._betas = Betas(folder.scheduler())
        self.denoiser = folder.network("unet", diffusers.UNet2DConditionModel)
        self.text_encoder = folder.encoder(transformers.CLIPTextModel)
        self._tokenizer = folder.tokenizer(transformers.CLIPTokenizer)
        self._vae = folder.network("vae", diffusers.AutoencoderKL)
        unet, channels = self.denoiser.config, self._vae.config.latent_channels
        _require_fit(
            folder, "text width", self.text_encoder.config.hidden_size, unet.cross_attention_dim
        )
        _require_fit(folder, "latent channels", channels, unet.out_channels)
        inpainting = unet.in_channels == 2 * channels + 1
        if unet.time_cond_proj_dim or (unet.in_channels != channels and not inpainting):
            raise Unsupported(f"the UNet of {folder.path} wants inputs beyond text and a mask")
        downscale = 2 ** (len(self._vae.config.block_out_channels) - 1)
        self.topology = ImageTopology(
            family="Stable Diffusion",
            channels=channels,
            downscale=downscale,
            multiple=downscale,
            size=_side(unet.sample_size) * downscale,
            flow=False,
            inpainting=inpainting,
            schedules=SCHEDULES,
        )
        clip = self.text_encoder.config
        rows, width = clip.max_position_embeddings, clip.hidden_size
        self.layout = Layout(
            Stack(blocks_of(self.text_encoder, "layers"), width, rows), (rows, width)
        )

    def require_room(self, prompt: str) -> None:
        _require_room(len(self._tokens(prompt)), self.text_encoder.config.max_position_embeddings)

    def embed(self, prompt: str) -> Embedding:
        tokens = torch.tensor([self._tokens(prompt)], device=self.text_encoder.device)
        return (self.text_encoder(tokens)[0],)

    def _tokens(self, prompt: str) -> Any:
        limit = self.text_encoder.config.max_position_embeddings
        return self._tokenizer(prompt, padding="max_length", max_length=limit).input_ids

    def encode(self, picture: torch.Tensor) -> torch.Tensor:
        mean = self._vae.encode(picture.to(self._vae.dtype)).latent_dist.mode()
        return mean * self._vae.config.scaling_factor

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        return self._vae.decode(
            (latent / self._vae.config.scaling_factor).to(self._vae.dtype)
        ).sample


class Krea2(Family):
    _TEXT_LENGTH = 512

    def __init__(self, folder: Folder) -> None:
        import transformers

        self._scheduler = folder.scheduler()
        self.denoiser = folder.network("transformer", diffusers.Krea2Transformer2DModel)
        self.text_encoder = folder.encoder(transformers.Qwen3VLModel)
        self._vae = vae = folder.network("vae", diffusers.AutoencoderKLQwenImage)
        settings = ("text_encoder_select_layers", "is_distilled", "patch_size")
        # Only for its prompt template and its position ids. Its loop is never run.
        self._pipeline = pipeline = diffusers.Krea2Pipeline(
            scheduler=None,
            vae=vae,
            text_encoder=self.text_encoder,
            tokenizer=folder.tokenizer(transformers.AutoTokenizer),
            transformer=self.denoiser,
            **{name: folder.index[name] for name in settings if name in folder.index},
        )
        config, self._patch = self.denoiser.config, pipeline.patch_size
        text, taps = self.text_encoder.config.text_config, pipeline.text_encoder_select_layers
        _require_fit(folder, "text width", text.hidden_size, config.text_hidden_dim)
        _require_fit(folder, "text layers", len(taps), config.num_text_layers)
        _require_fit(folder, "patch width", vae.config.z_dim * self._patch**2, config.in_channels)
        self._mean, self._deviation = (
            torch.tensor(values, device=folder.device).view(1, -1, 1, 1)
            for values in (vae.config.latents_mean, vae.config.latents_std)
        )
        self.topology = ImageTopology(
            family="Krea 2",
            channels=vae.config.z_dim,
            downscale=pipeline.vae_scale_factor,
            multiple=pipeline.vae_scale_factor * self._patch,
            size=1024,
            flow=True,
            schedules=SCHEDULES,
        )
        rows, template = self._TEXT_LENGTH, pipeline.prompt_template_encode_start_idx
        read = blocks_of(self.text_encoder, "language_model.layers", max(taps))  # No later one is.
        self.layout = Layout(
            Stack(read, text.hidden_size, template + rows),
            (rows, len(taps), text.hidden_size),
            Stack(
                blocks_of(self.denoiser, "transformer_blocks"),
                config.num_attention_heads * config.attention_head_dim,
                rows,
                self.topology.multiple**2,
            ),
        )

    def schedule(self, name: str | None, steps: int, width: int, height: int) -> Schedule:
        """The shift grows in a line with the number of image tokens, unless it is distilled."""
        setting, tokens = self._scheduler.get, width * height // self.topology.multiple**2
        few, many = setting("base_image_seq_len", 256), setting("max_image_seq_len", 4096)
        low, high = setting("base_shift", 0.5), setting("max_shift", 1.15)
        shift = low + (high - low) * (tokens - few) / (many - few)
        distilled = self._pipeline.config.is_distilled
        return flow_schedule(self._scheduler, name, steps, 1.15 if distilled else shift)

    def require_room(self, prompt: str) -> None:
        pipeline = self._pipeline
        tokens = pipeline.tokenizer(pipeline.prompt_template_encode_prefix + prompt).input_ids
        _require_room(
            len(tokens) - pipeline.prompt_template_encode_start_idx,
            self._TEXT_LENGTH - pipeline.prompt_template_encode_num_suffix_tokens,
        )

    def embed(self, prompt: str) -> Embedding:
        device = self.text_encoder.device
        return tuple(self._pipeline.get_text_hidden_states(prompt, self._TEXT_LENGTH, device))

    def evaluate(
        self, latent: torch.Tensor, sigma: float, embedding: Embedding
    ) -> tuple[torch.Tensor, float, float]:
        (text, attended), dtype = embedding, self.denoiser.dtype
        patches = torch.nn.functional.pixel_unshuffle(latent, self._patch)
        grid = patches.shape[2:]
        output = self.denoiser(
            hidden_states=patches.flatten(2).transpose(1, 2).to(dtype),
            encoder_hidden_states=text,
            timestep=torch.tensor([sigma], device=latent.device, dtype=dtype),
            position_ids=self._pipeline.prepare_position_ids(text.shape[1], *grid, latent.device),
            encoder_attention_mask=attended,
        ).sample
        velocity = output.transpose(1, 2).unflatten(2, grid)
        return torch.nn.functional.pixel_shuffle(velocity, self._patch), 1.0, -sigma

    def encode(self, picture: torch.Tensor) -> torch.Tensor:
        video = self._vae.encode(picture[:, :, None].to(self._vae.dtype)).latent_dist.mode()
        return (video[:, :, 0] - self._mean) / self._deviation

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        video = (latent * self._deviation + self._mean)[:, :, None]
        return self._vae.decode(video.to(self._vae.dtype)).sample[:, :, 0]

    def rename_lora(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return dict(self._pipeline.lora_state_dict(tensors))


FAMILIES: dict[str, type[Family]] = {
    "DDPMPipeline": PixelUnet,
    "DDIMPipeline": PixelUnet,
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionImg2ImgPipeline": StableDiffusion,
    "StableDiffusionInpaintPipeline": StableDiffusion,
    "Krea2Pipeline": Krea2,
}


def _side(sample_size: int | list[int] | None) -> int:
    return max(sample_size) if isinstance(sample_size, list | tuple) else sample_size or 64


def _require_fit(folder: Folder, what: str, given: int, wanted: int) -> None:
    if given != wanted:
        raise InvalidInput(
            f"the parts of {folder.path} do not fit: for {what}, the denoiser wants {wanted} "
            f"and gets {given}"
        )


def _require_room(tokens: int, limit: int) -> None:
    if tokens > limit:
        raise InvalidInput(
            f"the prompt has {tokens} tokens and the encoder takes {limit}; shorten it"
        )
