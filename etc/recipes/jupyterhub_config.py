"""JupyterHub with batchspawner: merge this into jupyterhub_config.py."""

from typing import Any

c: Any = get_config()  # type: ignore[name-defined]  # noqa: F821 (JupyterHub defines it)

# A notebook leaves its GPU idle between cells, which time slices lend to its neighbours.
SHARES = {"quarter": "--gpu-share=25%", "half": "--gpu-share=50%"}


def options_from_form(form: dict[str, list[str]]) -> dict[str, str]:
    """batchspawner puts these into the job's script as they are, so no text of the user's is passed on."""
    return {"options": SHARES[form["gpu"][0]] + " --gpu-mode=timeslice"}


c.JupyterHub.spawner_class = "batchspawner.SlurmSpawner"
c.SlurmSpawner.options_form = """
<label for="gpu">GPU</label>
<select name="gpu" id="gpu" class="form-control">
  <option value="quarter">A quarter of a GPU</option>
  <option value="half">Half of a GPU</option>
</select>
"""
c.SlurmSpawner.options_from_form = options_from_form
