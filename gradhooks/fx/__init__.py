"""Graph hooks: watch an FX graph change, record what passes did, and predict the order of gradients."""

from gradhooks.fx.observers import observe
from gradhooks.fx.order import predict_order
from gradhooks.fx.passes import NodeInfo, PassLog, PassRecord

__all__ = ["NodeInfo", "PassLog", "PassRecord", "observe", "predict_order"]
