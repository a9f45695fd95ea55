"""Importing this teaches transformers 5 to run on Rafter.

It adds attn_implementation="rafter" and experts_implementation="rafter", and makes from_pretrained
keep the weights of NVFP4 and MXFP4 checkpoints in 4 bits.
"""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from rafter.transformers._attention import attention_forward
from rafter.transformers._claims import claim_checkpoints
from rafter.transformers._experts import experts_forward
from rafter.transformers._mask import describe_mask

__all__: list[str] = []

AttentionInterface.register("rafter", attention_forward)
AttentionMaskInterface.register("rafter", describe_mask)
ExpertsInterface.register("rafter", experts_forward)
claim_checkpoints()
