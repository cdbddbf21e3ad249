"""Run notebooks and store their outputs: python tutorials/execute.py NOTEBOOK ..."""

import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs, less the warnings and log lines that belong to this machine."""
    notebook = nbformat.read(path, as_version=4)
    metadata = nbformat.from_dict(notebook.metadata)
    with tempfile.TemporaryDirectory() as folder:
        sockets = {} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{folder}/kernel"}
        client = NotebookClient(notebook, km=AsyncKernelManager(**sockets), record_timing=False)
        client.execute(cwd=folder, cleanup_kc=True)
    notebook.metadata = metadata
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_noise(output)]
    return notebook


def _is_noise(output: nbformat.NotebookNode) -> bool:
    if output.output_type == "stream":
        output.text = "".join(line for line in output.text.splitlines(True) if "[torchrl][INFO]" not in line)
        return output.name == "stderr" or not output.text
    return False


if __name__ == "__main__":
    for name in sys.argv[1:]:
        nbformat.write(execute(Path(name)), name)
