"""Write a GIF or MP4 of one episode or game."""

import argparse
import itertools
import math
import os
from collections.abc import Sequence

import numpy as np

from lzapp.commands.agent_options import load_agent
from lzapp.commands.episodes import play_episode
from lzapp.commands.parser import prepare_output_path
from lzapp.errors import import_extra, require

CELL_PIXELS = 28  # per character of a board; stones are two characters apart
STONE_COLORS = {"x": "#d6453d", "o": "#f2b632", ".": "#24456e"}
MIN_FRAME_SIDE = 256


def run_record(options: argparse.Namespace) -> None:
    """Run `lzapp record` with the options from `parse_record`."""
    require(options.steps >= 1, "--steps must be positive.")
    require(options.fps is None or options.fps > 0, "--fps must be positive.")
    path = prepare_output_path(options.output, (".gif", ".mp4"))
    imageio = import_extra("imageio.v2", "media", "lzapp record")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    agent = load_agent(options.checkpoint, options)

    fps = options.fps or (2 if agent.game else 50)
    timing = {"duration": 1000 / fps, "loop": 0} if path.suffix.lower() == ".gif" else {"fps": fps}
    steps = itertools.islice(play_episode(agent, options, True), options.steps + 1)
    # A game's text may grow, as a score does, so the frame size depends on all steps.
    prefetched = list(steps) if agent.game else [next(steps)]
    first_frame = prefetched[0].frame
    require(
        isinstance(first_frame, str) or np.ndim(first_frame) in (2, 3),
        "The environment cannot be drawn: with render_mode='rgb_array', its render must return an "
        f"image, not {type(first_frame).__name__}.",
    )
    if agent.game:
        first_frame = _create_blank_board([step.frame for step in prefetched])
    shape = to_video_frame(first_frame).shape
    episode_return = 0.0
    step_count = 0
    with imageio.get_writer(path, **timing) as video:
        for step in itertools.chain(prefetched, steps):
            frame = crop_or_pad(to_video_frame(step.frame), shape)
            is_final_position = agent.game and step.action is None
            for _ in range(4 if is_final_position else 1):
                video.append_data(frame)
            episode_return += step.reward
            if step.action is not None:
                step_count += 1
    summary = f"Wrote {path}: {step_count} steps"
    if not (agent.game and agent.game.players == 2):
        summary += f", return {episode_return:g}"
    print(f"{summary}.")


def _create_blank_board(texts: Sequence[str]) -> str:
    """Return blank text with the maximum width and height of `texts`."""
    boards = [text.splitlines() for text in texts]
    width = max(len(line) for board in boards for line in board)
    return f"{' ' * width}\n" * max(map(len, boards))


def to_video_frame(rendering: str | np.ndarray) -> np.ndarray:
    """Convert a game's text or an image to uint8 RGB [H, W, 3].

    The longer side is at least `MIN_FRAME_SIDE`, and both are multiples of 16, as codecs require.
    """
    frame = draw_board(rendering) if isinstance(rendering, str) else np.asarray(rendering, np.uint8)
    frame = np.stack([frame] * 3, -1) if frame.ndim == 2 else frame[..., :3]
    zoom = math.ceil(MIN_FRAME_SIDE / max(frame.shape[:2]))
    frame = frame.repeat(zoom, 0).repeat(zoom, 1)
    return crop_or_pad(frame, [math.ceil(side / 16) * 16 for side in frame.shape[:2]])


def crop_or_pad(frame: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Crop or edge-pad `frame` [H, W, 3], at its bottom and right, to `shape[:2]`."""
    frame = frame[: shape[0], : shape[1]]
    return np.pad(
        frame, [(0, shape[0] - len(frame)), (0, shape[1] - frame.shape[1]), (0, 0)], "edge"
    )


def draw_board(text: str) -> np.ndarray:
    """Draw a game's text as RGB [H, W, 3], with an isolated X, O or dot as a disc."""
    from PIL import Image, ImageDraw, ImageFont

    lines = text.splitlines()
    size = (CELL_PIXELS * (max(map(len, lines)) + 3), 2 * CELL_PIXELS * len(lines) + CELL_PIXELS)
    image = Image.new("RGB", (2 * size[0], 2 * size[1]), "#16304f")  # 2x, for antialiasing
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(1.5 * CELL_PIXELS)
    for row, line in enumerate(lines):
        for column, symbol in enumerate(line):
            center = (2 * CELL_PIXELS * (column + 1), 4 * CELL_PIXELS * row + 2.5 * CELL_PIXELS)
            is_isolated = f" {line} "[column : column + 3].split() == [symbol]
            if is_isolated and symbol.lower() in STONE_COLORS:
                draw.circle(center, 1.7 * CELL_PIXELS, STONE_COLORS[symbol.lower()])
            else:
                draw.text(center, symbol, "#dbe6f3", font, "mm")
    return np.asarray(image.reduce(2))
