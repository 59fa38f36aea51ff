"""From diagnosed slides to a served model and a worklist. `make example` runs it.

The slides are drawn by `make_slides.py`, so that it needs no data. To use your own:
python examples/slides_to_server.py diagnoses.csv archive/ incoming/
"""

import subprocess
import sys
import time
from pathlib import Path

from make_slides import make_slides

import pcir
import pcir_training

OUT, PORT = Path("example"), 3100

diagnoses, archive, incoming = map(Path, sys.argv[1:]) if sys.argv[1:] else make_slides(OUT)

# Learn from each slide's diagnosis, with no outlines, at 1 µm per pixel. This is `pcir train`.
model = pcir_training.train(diagnoses, OUT / "model", slide_folder=archive, mpp=1.0)
print(model.metadata.learnt_from, model.check.message, sep="\n")

# Serve it, and let its jobs read the folder of new slides.
serve = [sys.executable, "-m", "pcir_cli", "serve", model, "--port", str(PORT)]
server = subprocess.Popen([*serve, "--state", OUT / "state", "--job-roots", incoming])
try:
    with pcir.Client(f"http://127.0.0.1:{PORT}") as client:
        while server.poll() is None and not client.is_ready():
            time.sleep(0.5)
        client.wait_for_job(client.submit_job(path=incoming.resolve()))
        for row in client.worklist():
            print({name: row[name] for name in ("slide", "quality", "p_value", "is_anomaly")})
finally:
    server.terminate()
    server.wait()
