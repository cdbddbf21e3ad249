"""Writing a run's ``model/`` folder."""

import shutil
from pathlib import Path
from typing import Any

from objectives.recipes.run.errors import first_line
from objectives.recipes.run.files import atomic_folder


def save_model(network: Any, tokenizer: Any, folder: Path) -> None:
    """Replace `folder` as a whole, so that a full disk leaves the old one. Files that the user added stay."""
    with atomic_folder(folder.resolve()) as new:  # it may be a link to a larger disk
        # Transformers 5.0 refuses to save settings that it loads, such as a temperature without do_sample.
        settings = network.generation_config
        network.generation_config = type(settings)()
        try:
            network.save_pretrained(new)
            settings.to_json_file(new / "generation_config.json")
            tokenizer.save_pretrained(new)
        except Exception as error:  # safetensors and tokenizers report a full disk with errors of their own
            raise OSError(first_line(error)) from error
        finally:
            network.generation_config = settings
        if folder.is_dir():
            replaced = [path.name for path in (*new.iterdir(), *folder.glob("model[.-]*safetensors*"))]
            shutil.copytree(
                folder,
                new,
                ignore=lambda where, _: replaced if Path(where) == folder else (),
                dirs_exist_ok=True,
            )
