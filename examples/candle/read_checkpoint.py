"""Lists the model's weights in a checkpoint, and prints the checksum that the trainer does."""

import sys
import zlib

from safetensors.numpy import load_file

NOT_WEIGHTS = ("adamw.", "diloco.", "blobs", "checksum", "manifest")


def main(path: str) -> None:
    count, checksum = 0, 0
    for name, array in sorted(load_file(path).items()):
        if not name.startswith(NOT_WEIGHTS):
            print(name, array.shape)
            count, checksum = count + array.size, zlib.crc32(array.tobytes(), checksum)
    print(f"{count} weights, checksum {checksum:08x}")


if __name__ == "__main__":
    main(sys.argv[1])
