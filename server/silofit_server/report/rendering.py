"""Our own SVG figures as PNG or PDF, for the places that take no SVG. It knows only the shapes that svg.py draws."""

import re
import warnings
from io import BytesIO
from typing import Any, Literal
from xml.etree import ElementTree

POINTS_PER_PIXEL = 0.75
PIXELS_PER_INCH = 96
INK = "#1c2530"
_ANCHORS = {"start": "left", "middle": "center", "end": "right"}


def title_of(svg: str) -> str:
    return ElementTree.fromstring(svg).findtext("title", "")


def rendered(svg: str, kind: Literal["png", "pdf"], zoom: float = 2.0) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    root = ElementTree.fromstring(svg)
    width, height = float(root.attrib["width"]), float(root.attrib["height"])
    figure = Figure(figsize=(width / PIXELS_PER_INCH, height / PIXELS_PER_INCH))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    file = BytesIO()
    with matplotlib.rc_context({"text.parse_math": False, "pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _draw(axes, root, 0.0, 0.0)
        figure.savefig(
            file, format=kind, dpi=zoom * PIXELS_PER_INCH, metadata={"CreationDate": None} if kind == "pdf" else None
        )
    return file.getvalue()


def _draw(axes: Any, parent: ElementTree.Element, left: float, top: float) -> None:
    """Draw the parent's shapes in their order, with its corner at this place."""
    for shape in parent:
        keys = shape.attrib
        style: dict[str, Any] = {"zorder": 1}
        x, y = (float(keys.get(name, keys.get(f"c{name}", 0))) for name in "xy")
        numbers = [float(each) for each in re.findall(r"[^ ,]+", keys.get("points", ""))]
        xs, ys = [left + each for each in numbers[::2]], [top + each for each in numbers[1::2]]
        width = float(keys.get("stroke-width", 1)) * POINTS_PER_PIXEL
        match shape.tag:
            case "svg":
                _draw(axes, shape, left + x, top + y)
            case "polyline":
                dashes = "--" if "stroke-dasharray" in keys else "-"
                axes.plot(xs, ys, dashes, color=keys["stroke"], linewidth=width, solid_capstyle="butt", **style)
            case "polygon":
                axes.fill(
                    xs, ys, color=keys.get("fill", INK), alpha=float(keys.get("opacity", 1)), linewidth=0, **style
                )
            case "rect" if "%" not in keys["width"]:
                across, down = float(keys["width"]), float(keys["height"])
                xs, ys = (
                    [left + x + each for each in (0, across, across, 0)],
                    [top + y + each for each in (0, 0, down, down)],
                )
                axes.fill(
                    xs,
                    ys,
                    facecolor=keys.get("fill", INK),
                    edgecolor=keys.get("stroke", "none"),
                    linewidth=width,
                    **style,
                )
            case "circle":
                size = 2 * float(keys["r"]) * POINTS_PER_PIXEL
                axes.plot(left + x, top + y, "o", color=keys["fill"], markersize=size, markeredgewidth=0, **style)
            case "text":
                is_turned = "rotate" in keys.get("transform", "")
                axes.text(
                    *((left + y, top - x) if is_turned else (left + x, top + y)),
                    shape.text or "",
                    ha=_ANCHORS[keys.get("text-anchor", "start")],
                    rotation=90 * is_turned,
                    rotation_mode="anchor",
                    color=keys.get("fill", INK),
                    weight=keys.get("font-weight", "normal"),
                    size=0.88 * float(keys.get("font-size", 12)) * POINTS_PER_PIXEL,  # its font is wider than Arial
                    **style,
                )
            case _:
                assert shape.tag in ("title", "rect"), f"<{shape.tag}> cannot be drawn"
