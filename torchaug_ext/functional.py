"""torchvision's `transforms.v2.functional`, so that `import torchaug_ext.functional` works as it does there."""

import sys

from torchvision.transforms.v2 import functional

sys.modules[__name__] = functional
