"""The benchmark's results as an SVG bar chart."""

WIDTH, LABELS, BARS, ROW = 720, 130, 430, 22


def draw(cases):
    """One group of bars a case, each on its own scale."""
    marks, y = [], 8
    for title, results in cases.items():
        y += ROW
        marks.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        longest = max(result["seconds"] for result in results.values())
        for name, result in sorted(results.items(), key=lambda item: item[1]["seconds"]):
            y += ROW
            length = max(1, round(BARS * result["seconds"] / longest))
            colour = "#1a7f64" if name == "fsdpconv" else "#9aa4af"
            memory = "" if name == "cp" else f", {result['megabytes']:,.0f} MB"
            marks += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{LABELS}" y="{y - 13}" width="{length}" height="16" fill="{colour}"/>',
                f'<text x="{LABELS + length + 6}" y="{y}">{result["seconds"]:.1f} s{memory}</text>',
            ]
        y += 8
    font = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 8}" {font}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *marks, "</svg>\n"])
