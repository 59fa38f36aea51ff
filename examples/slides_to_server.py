"""From an archive of slides to a served model and a worklist. `make example` runs it.

The slides are drawn by `make_slides.py`, so that it needs no data. To use your own, give a slide
manifest and a folder of new slides: python examples/slides_to_server.py archive.csv incoming/
"""

import subprocess
import sys
import time
from pathlib import Path

from make_slides import make_slides

import pcir
import pcir_training

OUT, PORT = Path("example"), 3100

archive, incoming = map(Path, sys.argv[1:3]) if sys.argv[1:] else make_slides(OUT / "slides")

# Train on normal tissue and 16 annotated tiles, at 1 µm per pixel. This is `pcir train`.
model = pcir_training.train(archive, OUT / "model", mpp=1.0, max_patches=600, known_anomalies=16)

# Quantise it for the CPU. This is `pcir export --to int8`.
print(pcir.export(model, archive, OUT / "model-int8"))

# Serve it, and let its jobs read the folder of new slides.
serve = [sys.executable, "-m", "pcir_cli", "serve", OUT / "model-int8", "--port", str(PORT)]
server = subprocess.Popen([*serve, "--state", OUT / "state", "--job-roots", incoming])
try:
    with pcir.Client(f"http://127.0.0.1:{PORT}") as client:
        while server.poll() is None and not client.is_ready():
            time.sleep(0.5)
        job = client.wait_for_job(client.submit_job(path=incoming.resolve(), site="synthetic-a"))
        worklist = client.job_results(job).to_pandas()
finally:
    server.terminate()
    server.wait()

print(worklist[["slide", "quality", "slide_score", "regions", "largest_region_mm"]].to_string())
