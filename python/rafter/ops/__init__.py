"""Importing this registers torch.ops.rafter.*, which a saved torch.export program needs.

Nothing else has to: `import rafter` does so if PyTorch is there by then, as does the first call
that is traced or has a gradient. Call the functions of `rafter`, and not those in here.
"""

from rafter.ops import _attention_gradient as _attention_gradient
from rafter.ops import _linear_gradient as _linear_gradient
from rafter.ops import _moe_gradient as _moe_gradient
from rafter.ops._attention import attention as attention
from rafter.ops._linear import linear as linear
from rafter.ops._moe import experts as experts
from rafter.ops._moe import moe as moe
from rafter.ops._moe import route as route
from rafter.ops._quantize import convert_scales as convert_scales
from rafter.ops._quantize import dequantize as dequantize
from rafter.ops._quantize import quantize as quantize

__all__: list[str] = []
