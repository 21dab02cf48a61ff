"""The README's chart: each contender's speed as a share of memcpy's."""

CASES = (
    "convert f32 to bf16",
    "convert bf16 to f8e4m3fn",
    "transpose f32",
    "transpose bf16",
    "transpose bf16 to f8e4m3fn",
    "transpose u8 NHWC to NCHW",
    "relayout bf16 to TPU tiles",
    "slice f32 box",
    "hash f32",
    "reshard f32 rows to columns",
)
BARS = {
    "ours": ("xlarray", "#0b5fa5"),
    "JAX": ("JAX", "#8e5aa8"),
    "torch": ("torch", "#e8833a"),
    "NumPy": ("NumPy", "#8c8c8c"),
}


def draw(races, path):
    # asv imports every module here, also where it has installed only the library.
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    names = [name for name in CASES if name in races]
    figure = Figure(figsize=(8, 1 + 0.55 * len(names)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(BARS) + 1)
    for slot, (contender, (label, colour)) in enumerate(BARS.items()):
        shares = {
            position + slot * height: races[name]["memcpy"] / races[name][contender]
            for position, name in enumerate(names)
            if contender in races[name]
        }
        axes.barh(list(shares), list(shares.values()), height, label=label, color=colour)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks([position + 1.5 * height for position in range(len(names))], names)
    axes.set_ylim(len(names) - height, -height)
    axes.set_xlabel("share of memcpy's speed; every library by its best path, in reused memory")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "xlarray"}):
        figure.savefig(path, metadata={"Date": None})
