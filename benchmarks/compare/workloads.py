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
    sampling: Sampling = "crop"
    batch_size: int = 32
    server: Literal["minio", "nginx", None] = None
    tls: bool = False

    @property
    def lossless(self) -> bool:
        return self.sources in ("rgb8", "bands16")


WORKLOADS = (
    Workload("large", "224 crops of 12 MP photos, local disk", "large"),
    Workload("buffer16", "224 crops of 12 MP photos, local disk, with a buffer of 16 MB", "large"),
    Workload("mixed", "224 crops of photos up to 36 MP, local disk", "mixed"),
    Workload("resized", "RandomResizedCrop(224) of 12 MP photos, local disk", "large", "resized crop"),
    Workload("small", "RandomResizedCrop(224) of 500 x 375 JPEGs, local disk", "small", "resized crop"),
    Workload("tiny", "32 x 32 PNGs, local disk", "tiny", "whole", batch_size=256),
    Workload("rgb8", "224 crops of lossless 12 MP photos, 3 x 8 bits, local disk", "rgb8"),
    Workload("bands16", "224 crops of lossless 12 MP satellite images, 4 x 16 bits, local disk", "bands16"),
    Workload("nginx", "224 crops of 12 MP photos, S3 served by nginx", "large", server="nginx"),
    Workload("tls", "224 crops of 12 MP photos, S3 served by nginx with TLS", "large", server="nginx", tls=True),
    Workload("s3", "224 crops of 12 MP photos, S3 served by MinIO with 30 ms added", "large", server="minio"),
)
