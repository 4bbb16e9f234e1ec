"""The settings of a resize, and the ones that each library uses."""

from dataclasses import dataclass
from typing import Literal

Mode = Literal["nearest", "linear", "cubic", "area", "lanczos"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
NearestMode = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Library = Literal["torch", "opencv", "pillow", "tensorflow"]


@dataclass(frozen=True)
class Options:
    """The defaults are ONNX's. A setting that the mode ignores is left at its default."""

    mode: Mode = "nearest"
    coordinate_transformation_mode: Coordinates = "half_pixel"
    nearest_mode: NearestMode = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    like: Library | None = None


def preset(like: object, mode: object, antialias: object, coordinates: object) -> dict[str, str | float | bool]:
    """The keywords that reproduce a library's resize, given the caller's keywords that select its variant."""
    if mode == "nearest" and like in ("torch", "opencv"):
        return {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if mode == "nearest" and like in ("pillow", "tensorflow"):
        rounding = "round_prefer_ceil" if coordinates in ("align_corners", "half_pixel") else "floor"
        return {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": rounding}
    pillow: dict[str, str | float | bool] = {"cubic_coeff_a": -0.5, "exclude_outside": True}
    if like == "pillow" or (like == "torch" and (antialias or mode == "lanczos")):
        return {**pillow, "antialias": True}
    # TensorFlow's older operators, which count from the corner, keep OpenCV's cubic and repeat the edge.
    if like == "tensorflow" and coordinates not in ("asymmetric", "align_corners"):
        return pillow
    return {}
