"""What the key of a dict's entry says about its value. Keys are matched without case, and without a prefix `gt_`."""

import enum
import functools
import re


class FieldType(enum.Flag):
    """The meanings that a key may have."""

    NONE = 0
    IMAGE = enum.auto()
    BOXES = enum.auto()
    KEYPOINTS = enum.auto()
    MASK = enum.auto()  # an image under this key holds class ids
    DENSE_ANNOTATION = enum.auto()  # it describes the image's pixels, whatever its size
    INSTANCE_ROWS = enum.auto()  # it has a row for each box
    IMAGE_PROPERTY = enum.auto()  # it describes the image as a whole


_PATTERNS = {
    FieldType.IMAGE: r"image|img|pixel_values|video|frames?",
    FieldType.BOXES: r"b?box|b?boxes|bboxs|bndbox|bounding_?box(es)?",
    FieldType.KEYPOINTS: r"key_?points|kpts|landmarks",
    FieldType.MASK: r"masks?|segmentation(_mask|_map)?|(seg|label)_?map",
    FieldType.DENSE_ANNOTATION: r"masks|segmentations?|polygons?|flow|disparity",
    FieldType.INSTANCE_ROWS: (
        r"labels|classes|class_(ids|labels|names)|category_ids?|categories|scores|areas?|is_?crowd|difficult|truncated|"
        r"occluded|bbox(es)?|segmentations?|polygons|masks|key_?points|kpts|landmarks|num_keypoints|"
        r"(instance|object|track|annotation)_(ids|masks|labels)|(keypoints?|b?box|b?boxes)_(labels|scores|visib\w+)"
    ),
    FieldType.IMAGE_PROPERTY: (
        r"(.*_)?(image|img|id|index|idx|size|shape|height|width|scale|offset|file|filename|path|name|captions?)(_.*)?"
    ),
}


@functools.lru_cache(maxsize=1024)
def classify_key(key: str) -> FieldType:
    """Return all meanings of `key`."""
    name, field_type = key.lower().removeprefix("gt_"), FieldType.NONE
    for candidate, pattern in _PATTERNS.items():
        if re.fullmatch(pattern, name):
            field_type |= candidate
    return field_type


@functools.lru_cache(maxsize=1024)
def get_annotation_type(key: str) -> FieldType | None:
    """Return the type of annotation that `key` names, if its value has to move with the image."""
    return classify_key(key) & (FieldType.BOXES | FieldType.KEYPOINTS | FieldType.DENSE_ANNOTATION) or None
