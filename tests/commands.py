import subprocess
import sys


def pcir(*arguments, status=0):
    """Run the command as a user does. No mistake of theirs may end in a traceback."""
    command = [sys.executable, "-m", "pcir_cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done
