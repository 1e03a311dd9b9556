"""torchvision transforms for a `ClipDataset` of mouth crops. All frames of a clip get the same parameters."""

from torchvision.transforms import v2

NETWORK_SIZE = 88  # pixels of a 96-pixel crop that auto_avsr and AV-HuBERT take as input
_COLOUR_JITTER = 0.2  # the maximum relative change of brightness and contrast


def augmentation(size: int | tuple[int, int] = NETWORK_SIZE) -> v2.Compose:
    """For training: a random crop of this `size`, a random horizontal flip, and colour jitter."""
    jitter = v2.ColorJitter(brightness=_COLOUR_JITTER, contrast=_COLOUR_JITTER)
    return v2.Compose([v2.RandomCrop(size), v2.RandomHorizontalFlip(), jitter])


def centre_crop(size: int | tuple[int, int] = NETWORK_SIZE) -> v2.CenterCrop:
    """The counterpart of `augmentation` for testing."""
    return v2.CenterCrop(size)
