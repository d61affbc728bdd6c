"""Others' text on a terminal. It must not be able to move the cursor, retitle the window or fill the clipboard."""

_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def without_controls(text: str) -> str:
    return text.translate(_CONTROLS)
