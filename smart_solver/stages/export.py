"""A run with its base models inside it, for a machine with no network."""

import shutil
from pathlib import Path

from smart_solver import hub
from smart_solver.config import CacheSettings, PartsSettings, Settings, model_settings
from smart_solver.errors import InputError
from smart_solver.files import filling_whole
from smart_solver.runs import BUNDLED, Run
from smart_solver.solvers.needs import trained_models


def export(source: Run, settings: Settings, out: Path) -> None:
    if settings.captions.enabled and settings.captions.server.url:
        raise InputError("an exported run can reach no server; add captions.server.url=null or captions.enabled=false")
    with filling_whole(out) as draft:
        target = Run(draft)
        for role, (section, name) in model_settings(settings).items():
            model = getattr(section, name)
            bundled = f"{BUNDLED}{role}{'.pth' if hub.is_pth(model) else ''}"
            for path, inside in hub.model_files(model).items():
                (draft / bundled / inside).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, draft / bundled / inside)
            setattr(section, name, bundled)
        best = settings.solver.checkpoint == "best"
        for model in trained_models(settings):
            shutil.copyfile(source.weights(model, best), target.weights(model, best))
        # Paths and devices of the machine that trained it mean nothing on the next.
        settings.data.path, settings.cache, settings.device = None, CacheSettings(), "auto"
        settings.data.extra = []
        if settings.solver.instructblip:
            settings.solver.parts = PartsSettings()
        source.copy_record(target)
        target.write_settings(settings)
