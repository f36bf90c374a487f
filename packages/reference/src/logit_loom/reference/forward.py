"""The forward pass, from tokens to logits."""

from collections.abc import Callable
from functools import partial

from . import streams
from .attention import attention
from .batch import Batch
from .delta_net import delta_net
from .feed_forward import dense, mixture_of_experts
from .latent import latent_attention
from .ngrams import ngram_embedding
from .ops import Array, Ints, soft_cap
from .spec import Attention, Block, DeltaNet, Dense, Experts, LatentAttention


def forward(b: Batch, tokens: Ints, wanted: Ints) -> Array:
    """The logits of the ``wanted`` rows."""
    x = b.look_up("token_embd", tokens, b.spec.vocabulary_size, b.spec.width)
    x = b.site("embedding", x * b.spec.embedding_scale)
    if b.spec.streams:
        x = streams.fan_out(b.spec.streams, x)
    for number, spec in enumerate(b.spec.blocks):
        x = block(b.in_block(number), spec, x, tokens)
    x = streams.merge(b, b.spec.streams, x) if b.spec.streams else b.norm("output_norm", x)
    return unembed(b.only(wanted), b.site("final_norm", x)[wanted])


def block(b: Batch, spec: Block, x: Array, tokens: Ints) -> Array:
    mix, feed = partial(mixer, b, spec), partial(feed_forward, b, spec)
    if spec.ngrams:
        x = x + ngram_embedding(b, spec.ngrams, x, tokens)
    if b.spec.streams:
        x = streams.connect(b, b.spec.streams, "hc_attn", x, "attention_output", mix)
        x = streams.connect(b, b.spec.streams, "hc_ffn", x, "ffn_output", feed)
    else:
        x = x + b.site("attention_output", sublayer(b, "attn_norm", mix, "post_attention_norm", x))
        x = x + b.site("ffn_output", sublayer(b, b.spec.ffn_norm, feed, "post_ffw_norm", x))
    return b.site("residual", x)


def sublayer(b: Batch, before: str, layer: Callable[[Array], Array], after: str, x: Array) -> Array:
    y = layer(b.norm(before, x))
    return b.norm(after, y) if b.spec.post_norms else y


def mixer(b: Batch, spec: Block, x: Array) -> Array:
    match spec.mixer:
        case Attention():
            return attention(b, spec.mixer, x)
        case LatentAttention():
            return latent_attention(b, spec.mixer, x)
        case DeltaNet():
            return delta_net(b, spec.mixer, x)


def feed_forward(b: Batch, spec: Block, x: Array) -> Array:
    match spec.ffn:
        case Dense():
            return dense(b, spec.ffn, x)
        case Experts():
            return mixture_of_experts(b, spec.ffn, x)


def unembed(b: Batch, x: Array) -> Array:
    matrix = "output" if b.has("output.weight") else "token_embd"
    return soft_cap(b.linear(matrix, x, b.spec.vocabulary_size), b.spec.logit_cap)
