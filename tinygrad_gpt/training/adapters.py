"""Taking the LoRA adapters out of a run, whose model files have them merged in."""

from pathlib import Path

from tinygrad_gpt import nn
from tinygrad_gpt.models import adapters, load_model
from tinygrad_gpt.models.weights import StoredWeights
from tinygrad_gpt.text.sources import Source, anchored
from tinygrad_gpt.training import run_folder
from tinygrad_gpt.training.run_folder.checkpoints import ARRAYS, STATE, Checkpoints


def export_adapter(source: Source, out: Source, base: Source | None = None) -> None:
    """Write the adapters of RUN, RUN/best or a checkpoint in peft's format. `base` replaces the run's `init`."""
    if not (run := run_folder.run_of(checkpoint := anchored(source))) or not (steps := Checkpoints(run).steps()):
        raise FileNotFoundError(f"{source} is no run with a checkpoint; give the folder of a run trained with --lora")
    if not (checkpoint / STATE).is_file():  # of the two checkpoints that a run keeps, the best is never the later
        checkpoint = Checkpoints(run).path(steps[-1] if checkpoint == run else steps[0])
    record = run_folder.read_record(run)
    if record["own"]["model"]:
        raise ValueError(f"{source} trained a model that was built in Python; give that model to save_adapter")
    if "model.lora" not in record["recipe"]:
        raise ValueError(f"{source} trained all its weights, so it has no adapters; train with --lora RANK to get some")
    base = base or record["recipe"]["model.init"]
    try:
        model = load_model(base)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"an adapter needs its base model, and {error}. Name it with --base") from None
    if any(isinstance(module, nn.LoRALinear) for module in model.modules()):
        raise ValueError(f"{source} began from the adapter {base}, and peft needs a whole model as the base")
    trained = nn.add_lora(load_model(checkpoint), record["recipe"]["model.lora"])
    state = StoredWeights(checkpoint, [ARRAYS])
    trained.load_state_dict({name: state.read(f"/model/{name}") for name in trained.named_state()})
    adapters.check_base(model, adapters.identity(trained), base)
    adapters.write(trained, Path(out).expanduser(), base)
