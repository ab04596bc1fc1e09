"""What stands for NCCL's options in a PyTorch that was built without NCCL."""

import types
from datetime import timedelta
from typing import NoReturn

from ..patches import backends as patches

NCCL_TIMEOUT = timedelta(minutes=10)

# NCCL marks a setting that has not been chosen with this.
_UNDEFINED = -(2**31)
_SETTINGS = (
    "blocking cga_cluster_size collnet_enable cta_policy max_ctas min_ctas nvls_ctas split_share "
    "traffic_class"
)


class NCCLConfig(types.SimpleNamespace):
    """These tune NCCL's kernels, and change neither values nor the order of calls."""

    def __init__(self) -> None:
        super().__init__(**dict.fromkeys(_SETTINGS.split(), _UNDEFINED), net_name=None)


class Options:
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = NCCLConfig()
        self.global_ranks_in_group: list[int] = []
        self.group_name = ""
        patches.record_timeout(self, NCCL_TIMEOUT)


class ProcessGroupNCCL:
    NCCLConfig = NCCLConfig
    Options = Options
    NCCL_CTA_POLICY_DEFAULT = 0
    NCCL_CTA_POLICY_EFFICIENCY = 1
    NCCL_CTA_POLICY_ZERO = 2

    def __init__(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("trainyard does not support ProcessGroupNCCL(); use new_group")
