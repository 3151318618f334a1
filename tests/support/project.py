"""Where the project keeps things."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / "target"
LIBRARY = TARGET / "release" / "librsrs.so"
