"""The steps that a plan is made of: the one definition that Python and C++ share.

A plan is a stream of float64 records, `op, buffer, count, *parameters`. The build writes C++
declarations from this file, so it imports nothing but the standard library.
"""

from enum import IntEnum
from typing import Any, Self

HEADER_LENGTH = 3
MAX_PIXELS = 2**28
LOOKUP_LENGTH = 256
MAX_MEDIAN_SIZE = 15  # a byte can count the pixels of its window
MAX_TILES_PER_SIDE = 64
STATUS_TEXT_LENGTH = 216


class Op(IntEnum):
    """What a step does to its buffer. The string names its parameters; `*name` is a trailing list.

    Pickles store the codes, so a new operation goes at the end.

    Example:
        >>> T.Op.CROP.fields
        ('top', 'left', 'height', 'width')
    """

    _value_: Any
    fields: tuple[str, ...]

    def __new__(cls, fields: str) -> Self:
        code = len(cls.__members__)
        member = int.__new__(cls, code)
        member._value_ = code
        member.fields = tuple(fields.split())
        return member

    # Directly follows the load of a float image on a GPU. If a value that is read lies outside [low, high], which
    # contains 0, one such value is stored in entry `slot` of the plan's range report.
    CHECK_RANGE = "slot low high"

    # `index` picks one sample of a stacked tensor, and is -1 for a tensor that holds one sample.
    LOAD = "tensor index"
    STORE = "tensor index"
    # Stores 1 where a flow step's vector is valid and 0 elsewhere, as uint8, and clears the invalid vectors.
    STORE_VALIDITY = "tensor index"
    # Starts an RGB buffer from a JPEG file's bytes, or from its pixels: all, or just the region that is read.
    # The size is the upright one. The buffer is `reduction` times smaller; with 0 it is not, but the file
    # is decoded as small as the resizes that read it allow.
    DECODE = "tensor height width orientation reduction"
    # `source` is another buffer, counted from the step's own so that plans can be concatenated.
    FORK = "source"

    CROP = "top left height width"
    FLIP = "vertical"
    PAD = "left top right bottom mode *fill"
    SHIFT = "right down mode *fill"
    RESIZE = "height width filter antialias"
    # The matrix takes output coordinates to input coordinates. Pixel i covers [i, i + 1).
    WARP = "height width filter border xx xy x1 yx yy y1 wx wy w1 *fill"
    # A separable filter of odd size: `width` horizontal weights, then the vertical ones.
    CONVOLVE = "mode width *weights"
    SHARPNESS = "factor"
    # Resamples optical flow among the vectors that are valid: inside the window that starts at (top, left),
    # smaller than `limit`, and set in the mask buffer `source`, unless that is 0. Outputs that are not `shown`
    # are invalid, and invalid ones are NaN.
    # With A taking the second frame's source positions to its outputs, the matrices are
    # M, from the first frame's outputs to its source; A M minus the identity; and A's first two columns.
    FLOW = (
        "source height width scatter limit top left rows columns "
        "shown_top shown_left shown_rows shown_columns *matrices"
    )

    # Amounts and thresholds are fractions of the dtype's range; fills and values are stored as given.
    BRIGHTNESS = "factor"
    CONTRAST = "factor"
    SATURATION = "factor"
    HUE = "turns"
    OFFSET = "*amounts"
    GRAYSCALE = ""
    CHANNELS = "*indices"
    INVERT = ""
    POSTERIZE = "bits"
    SOLARIZE = "threshold"
    SOLARIZE_ADD = "amount threshold"
    AUTOCONTRAST = ""
    EQUALIZE = ""
    NORMALIZE = "*means_then_stds"
    CONVERT = "dtype scale"

    ERASE = "top left height width *value"
    ERASE_WITH_MEAN = "*rectangles"  # top, left, height and width of each
    # `add` keeps the pixels under the noise, and then each frame gets noise of its own.
    NOISE = "top left height width seed mean sigma add clip per_channel"
    BLEND = "source weight"
    PASTE = "source top left height width"

    # 256 results, as fractions of the range, for all channels or for each in turn. Floats interpolate between them.
    LOOKUP = "*table"
    # Scales and shifts the saturation and the value of HSV, and clamps both. Gray stays gray.
    SATURATION_VALUE = "saturation_gain saturation_shift value_gain value_shift"

    # Output position p shows the input at p + d(p). Buffer `source` is d: x and y in pixels, as float32, with every
    # column, and with the rows 0, `row_spacing`, 2 `row_spacing` and so on, between which it is interpolated.
    REMAP = "source filter border row_spacing *fill"
    # A correlation with a kernel of odd sides, listed by rows.
    FILTER_2D = "mode width *weights"
    MEDIAN = "size"  # of an odd square; the edge repeats
    # From uint8 sRGB to OpenCV's 8-bit Lab, or back.
    LAB = "inverse"
    # CLAHE of the first channel of uint8. `clip_limit` is a multiple of the mean count of a level, or 0 for none.
    EQUALIZE_TILES = "clip_limit tile_rows tile_columns"


class Filter(IntEnum):
    """How a resize or a warp interpolates.

    Example:
        >>> class Halve(T.Transform):
        ...     def draw(self, draw):
        ...         draw.resize(draw.size[0], draw.size[1] // 2, T.Filter.BOX)
        >>> Halve()(torch.tensor([[[0, 10, 20, 30]]], dtype=torch.uint8)).tolist()
        [[[5, 25]]]
    """

    NEAREST = 0
    NEAREST_EXACT = 1
    BILINEAR = 2
    BICUBIC = 3
    BOX = 4
    HAMMING = 5
    LANCZOS = 6


class PadMode(IntEnum):
    """What lies beyond an image's edge, for padding and for filters.

    Example:
        >>> class PadLeft(T.Transform):
        ...     def draw(self, draw):
        ...         draw.pad(2, 0, 0, 0, T.PadMode.SYMMETRIC)
        >>> PadLeft()(torch.tensor([[[1, 2, 3]]], dtype=torch.uint8)).tolist()
        [[[2, 1, 1, 2, 3]]]
    """

    CONSTANT = 0
    EDGE = 1
    REFLECT = 2
    SYMMETRIC = 3


class Border(IntEnum):
    """How a warp meets the fill.

    Example:
        >>> class Roll(T.Transform):
        ...     def draw(self, draw):
        ...         draw.warp((1, 0, 1, 0, 1, 0), T.Filter.NEAREST, border=T.Border.WRAP)
        >>> Roll()(torch.tensor([[[1, 2, 3]]], dtype=torch.uint8)).tolist()
        [[[2, 3, 1]]]
    """

    BLEND = 0  # the fill is interpolated like any pixel
    FADE = 1  # the edge fades to black, then into the fill: torchvision on tensors
    HARD = 2  # a pixel is fill exactly if its center is outside: Pillow
    EDGE = 3  # no fill; the edge repeats
    REFLECT = 4  # no fill; the image is mirrored about the centers of its edge pixels
    SYMMETRIC = 5  # no fill; the image is mirrored about its edges
    WRAP = 6  # no fill; the image is tiled, without interpolation across the seams


class DType(IntEnum):
    """Element types, named as in torch. The native kernels take the first four, and on the CPU also uint16."""

    UINT8 = 0
    FLOAT32 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    FLOAT64 = 4
    INT8 = 5
    INT16 = 6
    INT32 = 7
    INT64 = 8
    UINT16 = 9
    BOOL = 10


class ErrorCode(IntEnum):
    """The outcome of a native call. A failure comes with a text, up to three values and an input index."""

    OK = 0
    INVALID_ARGUMENT = 1  # text: the violated requirement
    INVALID_PLAN = 2  # text: the operation and the violated requirement
    INTEGER_OUT_OF_RANGE = 3  # text: the operation; values: the value, the minimum and the maximum
    TOO_MANY_PIXELS = 4  # text: the operation; values: the height, the width and the limit
    DECODE_FAILED = 5  # text: the damage that the decoder found; input index: the file
    OUT_OF_MEMORY = 6
    DECODE_UNSUPPORTED = 7  # as DECODE_FAILED, for a file that may be valid
