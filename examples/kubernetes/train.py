"""A minimal distributed job for training.yaml. It does not import netpick."""

import os

import torch
import torch.distributed as dist

has_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
dist.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)
total = torch.ones(1, device=device)
dist.all_reduce(total)
print(f"rank {dist.get_rank()}: all-reduce over {total.item():.0f} ranks")
dist.destroy_process_group()
