"""Working sites out of marks, for shapes of graph that the tiny model does not have."""

import pytest

from logit_loom.diffusion import ImageTopology, Scene
from logit_loom.sdcpp.sites import Mark, SiteMap, Survey

TOPOLOGY = ImageTopology(family="made up", channels=4, downscale=8, multiple=16, flow=True)
CLIP = [Mark("clip.prelude|x", 77, 8), Mark("clip.layers.0|x", 77, 8)]


def surveying(denoiser, encoding=(CLIP,)):
    def survey(scene):
        marks = [Mark(name, rows, 16) for name, rows in denoiser(scene.width * scene.height // 256)]
        return Survey(list(encoding), [[*marks, Mark("conditioning", 77, 8)]])

    return survey


def joint(name, padding=0):
    def marks(image):
        whole = 77 + image + padding
        return [("n.prelude|txt", 77), ("n.prelude|img", image), (f"n.blocks.0|{name}", whole)]

    return marks


@pytest.mark.parametrize(
    ("survey", "expected"),
    [
        (surveying(joint("txt_img")), ["text_encoder:0", "conditioning", "denoiser:0"]),
        (surveying(joint("txt_img"), [CLIP, CLIP]), ["conditioning", "denoiser:0"]),
        (surveying(joint("hidden_states")), ["text_encoder:0", "conditioning"]),
        (surveying(joint("txt_img", padding=3)), ["text_encoder:0", "conditioning"]),
        (surveying(lambda _: [("unet.input_blocks.0|h", 0)]), ["text_encoder:0", "conditioning"]),
    ],
    ids=["plain", "encoder run twice", "unknown order", "padded", "UNet"],
)
def test_what_cannot_be_explained_is_not_published(survey, expected):
    assert [str(found.site) for found in SiteMap(TOPOLOGY, survey).sites] == expected


def test_a_prompt_in_two_pieces_has_no_rows_at_the_encoder():
    sites, scene = SiteMap(TOPOLOGY, surveying(joint("txt_img"))), Scene("long", None, 32, 16)
    counts = sites.count_rows(surveying(joint("txt_img"), [CLIP, CLIP])(scene), 32 * 16)
    assert {(str(site), tokens): rows for (site, _, tokens), rows in counts} == {
        ("conditioning", "text"): 77,
        ("denoiser:0", "text"): 77,
        ("denoiser:0", "image"): 2,
    }
