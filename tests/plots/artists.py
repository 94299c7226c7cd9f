"""Reads back what a plot has drawn."""


def labelled(ax):
    artists, labels = ax.get_legend_handles_labels()
    return dict(zip(labels, artists, strict=True))


def heights(ax):
    return [bar.get_height() for bar in ax.patches]


def texts(artists):
    return [x.get_text() for x in artists]
