"""A bar chart as SVG, with a panel for each workload. It reads on a light page and on a dark one."""

from html import escape

TITLES = {
    "solo": "1 client",
    "crowd": "16 clients",
    "prefill": "Reading a 1,024-token prompt",
    "prefix": "8 clients, shared prefix",
}
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 380, 84, 230, 24
INK, OURS, THEIRS = "#78828e", "#2f81f7", "#a4adb8"


def draw(rates: dict[str, dict[str, float]], caption: str) -> str:
    """rates: by workload, then by server. The first server is highlighted."""
    shown = [name for name in TITLES if name in rates]
    panel_height = ROW_HEIGHT * (len(rates[shown[0]]) + 2)
    height = panel_height * -(-len(shown) // 2) + ROW_HEIGHT
    parts = []
    for index, name in enumerate(shown):
        left, top = index % 2 * PANEL_WIDTH, index // 2 * panel_height
        parts.append(f'<text x="{left + LABEL_WIDTH}" y="{top + 20}" font-weight="600">{TITLES[name]}</text>')
        for row, (server, rate) in enumerate(rates[name].items()):
            x, y, width = left + LABEL_WIDTH, top + 30 + row * ROW_HEIGHT, BAR_WIDTH * rate / max(rates[name].values())
            parts += [
                f'<text x="{x - 8}" y="{y + 14}" text-anchor="end">{escape(server)}</text>',
                f'<rect x="{x}" y="{y}" width="{width:.0f}" height="18" rx="2" fill="{THEIRS if row else OURS}"/>',
                f'<text x="{x + width + 6:.0f}" y="{y + 14}">{rate:,.0f}</text>',
            ]
    parts.append(f'<text x="{LABEL_WIDTH}" y="{height - 10}" font-size="12">{escape(caption)}</text>')
    frame = (
        f'viewBox="0 0 {2 * PANEL_WIDTH} {height}" width="{2 * PANEL_WIDTH}" font-family="sans-serif" font-size="14"'
    )
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} fill="{INK}">', *parts, "</svg>\n"])
