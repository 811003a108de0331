"""What is asked of every contender."""

from dataclasses import dataclass
from typing import Literal

CROP = 224
Sampling = Literal["crop", "resized crop", "whole"]


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    sources: str
    sampling: Sampling
    batch_size: int = 32
    remote: bool = False


WORKLOADS = (
    Workload("large", "224 crops of 12 MP photos, local disk", "large", "crop"),
    Workload("mixed", "224 crops of photos up to 36 MP, local disk", "mixed", "crop"),
    Workload("s3", "224 crops of 12 MP photos, S3 with 30 ms added", "large", "crop", remote=True),
    Workload("small", "RandomResizedCrop(224) of 500 x 375 JPEGs, local disk", "small", "resized crop"),
    Workload("tiny", "32 x 32 PNGs, local disk", "tiny", "whole", batch_size=256),
)
