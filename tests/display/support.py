from html.parser import HTMLParser

import numpy as np

import tilestream as ts


def store(folder, samples, **options):
    return ts.ingest(samples, folder / "store", progress=False, **options)


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def pixels(picture, panel=0):
    return np.asarray(picture._panels[panel].image)


class Page(HTMLParser):
    """The tags and the text nodes of something's HTML."""

    def __init__(self, thing):
        super().__init__()
        self.tags, self.nodes = [], []
        self.feed(thing._repr_html_().encode().decode())
        self.text = "".join(self.nodes)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.nodes.append(data)
