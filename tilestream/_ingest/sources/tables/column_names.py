"""The names by which a manifest's columns are obvious. Each list is in order of preference."""

import re

IMAGES = [
    *("images", "image", "img", "imagepath", "imgpath", "imagefile", "imagefilename", "filename", "filepath", "file"),
    *("path", "paths", "imagename", "imgname", "imageurl", "url", "imageid", "imgid", "id"),
]
LABELS = ["labels", "label", "class", "classname", "category", "target"]
MASKS = ["masks", "mask", "maskpath", "maskfile", "maskfilename"]
KNOWN = {*IMAGES, *LABELS, *MASKS}


def key(name: str) -> str:
    """The same for "File name", "file_name" and "FileName"."""
    return re.sub(r"[\s_-]+", "", name).casefold()
