"""Trains anomalib's STFPM on a folder of normal patches, and exports it, all with anomalib.

python benchmarks/peer/train.py FOLDER OUT EPOCHS
"""

import shutil
import sys
import tempfile

from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.models import Stfpm
from lightning import seed_everything

SIZE = (96, 96)


def train(folder: str, out: str, epochs: int) -> None:
    seed_everything(0)
    data = Folder("normal", folder, num_workers=0, test_split_mode="none", val_split_mode="none")
    # The post-processor clamps scores to 0–1, which would cost the peer both AUROC and time.
    model = Stfpm(
        "resnet18",
        pre_processor=Stfpm.configure_pre_processor(SIZE),
        post_processor=False,
        evaluator=False,
        visualizer=False,
    )
    with tempfile.TemporaryDirectory() as scratch:
        engine = Engine(
            default_root_dir=scratch,
            max_epochs=epochs,
            accelerator="cpu",
            limit_val_batches=0,
            enable_progress_bar=False,
        )
        engine.fit(model, data)
        shutil.move(engine.export(model, "onnx", scratch, input_size=SIZE).parent, out)


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
