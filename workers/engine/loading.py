"""From a worker's plan to an engine that is ready to step."""

from collections.abc import Callable

from workers.engine.calibration import calibrate
from workers.engine.generation import GenerationEngine
from workers.engine.pooling import PoolingEngine
from workers.intake.generation import Preparer
from workers.intake.intake import Intake
from workers.intake.pooling import PoolingPreparer
from workers.intake.prompts import PromptEncoder
from workers.llama.context import Context
from workers.llama.model import Model
from workers.llama.token_types import TokenTypes
from workers.messages import ModelFacts
from workers.plan import WorkerPlan
from workers.sampling.defaults import sampling_defaults


def load_engine(
    plan: WorkerPlan, on_progress: Callable[[float], None]
) -> tuple[GenerationEngine | PoolingEngine, ModelFacts]:
    allocation, settings, length = plan.allocation, plan.settings, plan.allocation.context_length
    model = Model(plan.file, allocation.offload, settings.pooling, on_progress)
    prompts = PromptEncoder(model, settings)
    if model.pooling != "none":
        types = TokenTypes(model)
        preparer = PoolingPreparer(model, prompts, length, settings.truncate, types.document_offset)
        facts = ModelFacts("rerank" if model.pooling == "rank" else "embed", length, length, plan.threads)
        return PoolingEngine(Intake(preparer.prepare, preparer.look_up), model, types, plan), facts
    context, table = Context(model, allocation.shape, plan.threads), prompts.vocabulary.table
    intake = Intake(Preparer(prompts, settings, length).prepare, prompts.look_up)
    defaults = sampling_defaults(model.metadata, settings)
    facts = ModelFacts(
        "generate", length, allocation.cache_tokens, plan.threads, prompts.dialect.name, table.text(table.eos), defaults
    )
    return GenerationEngine(intake, context, calibrate(context, length), plan), facts
