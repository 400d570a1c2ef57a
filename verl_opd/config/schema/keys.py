"""Each key's type, default, range and description. `examples` is what a refusal suggests, if not the default."""

from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import Field

from verl_opd.config.schema.kinds import EMPTY_LIST, AmongVerls, Automatic, Group, Text, Url, function_name
from verl_opd.objectives import horizons
from verl_opd.objectives.slots import DIVERGENCE, TOKEN_LOSS
from verl_opd.teachers.prompts import SUCCESSFUL_SIBLING

_FieldFunction = Annotated[str, function_name(*TOKEN_LOSS.built_ins)]
_Function = Annotated[str, function_name()]


class TeacherAdvantage(Group):
    """The teacher's verdict on each sampled token, added to the estimator's advantage."""

    enabled: bool | None = Field(
        None,
        description="`true` adds it to any estimator, and `false` to none; null means only to `opd` and `opd_grpo`",
    )
    coef: float = Field(1.0, ge=0, description="Its weight at the first step")
    final_coef: float | None = Field(None, ge=0, examples=[0.0], description="The weight moves linearly to this value")
    schedule_steps: int | None = Field(
        None, ge=2, examples=[100], description="The step at which `final_coef` is reached; null is the last step"
    )
    discount: float = Field(0.0, ge=0, le=1, description="How much of the later tokens' terms each token inherits")
    clip: float | None = Field(None, gt=0, examples=[10.0], description="Each token's log-ratio is clipped to ± this")
    refresh: bool = Field(
        False,
        description="With [several updates on a batch](fewer-rollouts.md#several-updates-on-a-batch), take it anew at "
        "each, from the student as it then is",
    )


class _TakesAFunction(Group):
    fn: _FieldFunction | None = Field(None, description="A built-in, or [your own](your-own-objective.md)")
    options: dict[str, Any] = Field({}, description="Its keyword-only arguments. Add each with `+`")


class _HasAScope(_TakesAFunction):
    scope: Literal["row", "batch"] = Field(
        "row",
        description="`batch` calls the function once, on [the step's whole batch]"
        "(your-own-objective.md#the-whole-batch), before the first update",
    )


class TokenAdvantage(_HasAScope):
    """A function that gives the advantage under the policy loss."""


class TokenWeight(_HasAScope):
    """A function that multiplies the direct loss, the advantage and the token loss."""


class TokenLoss(_TakesAFunction):
    """A function that gives one more loss for each token, with a gradient."""

    coef: float = Field(1.0, ge=0, description="Its weight")


class Algorithm(AmongVerls):
    teacher_advantage: TeacherAdvantage
    token_advantage: TokenAdvantage
    token_weight: TokenWeight
    token_loss: TokenLoss
    force_on_policy_ratio: Automatic = Field(
        "auto",
        description="Whether to skip the old-log-prob pass. `auto` skips it whenever no result changes, `true` refuses "
        "a run that needs it, and `false` always runs it",
    )
    seq_logprob_error_threshold: float | None = Field(
        None,
        gt=1,
        examples=[2.0],
        description="Mask a sequence whose mean of exp|log q_trainer − log q_sampler| exceeds this",
    )


class OffPolicy(Group):
    """Some prompts train on [a given answer](given-answers.md), and skip the rollout."""

    share: float = Field(0.0, ge=0, le=1, examples=[1.0], description="Their share of the prompts")
    response_key: Text = Field("response", description="The data column with those answers: a text, or messages")
    steps: int | None = Field(None, ge=1, examples=[100], description="The last step that has any; null is every step")
    nll_coef: float = Field(0.0, ge=0, examples=[1.0], description="The weight of their negative log-likelihood")


class Horizon(Group):
    """Training rollouts [stop early](fewer-rollouts.md#a-horizon). Validation keeps the whole length."""

    start: int | None = Field(None, ge=1, examples=[256], description="The most tokens of an answer in step 1")
    end: int | None = Field(
        None,
        ge=1,
        examples=[2048],
        description="Where the line ends, or the most that `fn` may choose; null is `data.max_response_length`",
    )
    steps: int | None = Field(None, ge=2, examples=[100], description="The step at which a straight line reaches `end`")
    fn: Annotated[str, function_name(*horizons.BUILT_INS)] | None = Field(
        None, description="In place of the line: `adaptive`, or your own function of the last step's metrics"
    )
    options: dict[str, Any] = Field({}, description="Its keyword arguments. Add each with `+`")


class Loss(AmongVerls):
    options: dict[str, Any] = Field({}, description="The divergence's keyword-only arguments. Add each with `+`")
    support: Literal["teacher_topk", "student_topk", "full"] = Field(
        "teacher_topk", description="The tokens that are compared"
    )
    tail: Literal["auto", "sampled", "bucket", "renormalize"] = Field(
        "auto",
        description="What becomes of the other tokens. `auto` is `sampled` [where that is valid]"
        "(objectives.md#the-sampled-tail), and otherwise `bucket`. A resumed run keeps its checkpoint's",
    )
    reverse_weight: float = Field(
        0.5,
        ge=0,
        le=1,
        description="Sets the divergence's option of that name. For `mixed_kl` and `jsd`, 0 is forward KL and 1 is "
        "reverse KL",
    )
    logit_free: Automatic = Field(
        "auto",
        description="Compute the loss from hidden states, and never build the logits. For a model where that would not "
        "be exact, `auto` builds the logits and `true` refuses the run",
    )
    head_kernel: Literal["auto", "triton", "torch"] = Field(
        "auto",
        description="What computes the [logit-free head](head.md#kernels). `auto` takes Triton on a GPU where its "
        "kernels pass a quick check, and `triton` stops the run where they do not",
    )


class TeacherKeys(AmongVerls):
    """One of the [teachers](teachers.md). The first one's name is `teacher_model`."""

    placement: Literal["auto", "colocated", "dedicated", "pool", "url", "self"] = Field(
        "auto",
        description="`auto` is `url` if one is set, `pool` if `distillation.nnodes` is above 0 and no teacher is "
        "`dedicated`, and else `colocated`",
    )
    weight: float = Field(
        1.0,
        ge=0,
        description="The factor on its divergence and its teacher term. [All teachers whose `key` fits a row]"
        "(teachers.md#several-teachers) teach it. At 0 it only lends its fields",
    )
    loss_mode: Annotated[str, function_name(*DIVERGENCE.built_ins)] | None = Field(
        None, description="Its own divergence; null is that of `distillation_loss`"
    )
    options: dict[str, Any] | None = Field(
        None, description="The keyword-only arguments of its divergence. Add each with `+`"
    )
    url: Url | None = Field(None, description="The base URL of a running vLLM or SGLang server")
    served_model_name: Text | None = Field(
        None,
        description="[The name](teacher-servers.md#which-model) under which that server knows the teacher or its "
        "adapter; null finds it by `model_path`",
    )
    api_key_env: Text | None = Field(
        None,
        description="The environment variable that holds that server's key. null is `VERL_OPD_TEACHER_API_KEY`, if "
        "only one server would get it",
    )
    adapter_path: Text | None = Field(
        None, description="For `colocated` and `dedicated`: a [LoRA adapter](models.md#adapters) on top of `model_path`"
    )
    prompt_key: Text | None = Field(
        None,
        examples=["teacher_prompt"],
        description="The data column with [the teacher's own prompt](teachers.md#a-prompt-of-its-own)",
    )
    images_key: Text | Annotated[list[Any], EMPTY_LIST] | None = Field(
        None,
        examples=["teacher_images"],
        description="The data column with [the teacher's own images](agents.md#images). `[]` shows it none, and null "
        "the student's",
    )
    system_prompt: Text | None = Field(None, description="Replaces the row's system prompt, for the teacher alone")
    prompt_fn: Annotated[str, function_name(SUCCESSFUL_SIBLING)] | None = Field(
        None, description="Makes the teacher's prompt from the row, its answer and its group"
    )
    alignment: Literal["auto", "ids", "bytes"] = Field(
        "auto",
        description="How its tokens are compared with the student's. `auto` is `ids` where the tokenizers agree, and "
        "otherwise [`bytes`](tokenizers.md)",
    )
    chat_template: Literal["auto", "student", "own"] = Field(
        "auto",
        description="The template in which it reads prompts. `auto` is its own, [wherever the run can give it that]"
        "(teachers.md#its-chat-template)",
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Options of that template, for the teacher alone. Add each with `+`"
    )
    ema: float | None = Field(
        None,
        gt=0,
        le=1,
        examples=[0.01],
        description="For `self`: the share of the student's weights that the teacher takes on after each batch",
    )
    max_token_len_per_gpu: int | None = Field(
        None,
        ge=1,
        examples=[65536],
        description="For `colocated`, `dedicated` and `self`: the most tokens in one of the teacher's micro-batches. "
        "With null, the run [chooses a size](teachers.md#colocated)",
    )


class TeacherRequests(Group):
    """Requests to teachers in the pool or behind a URL."""

    max_concurrency: int = Field(64, ge=1, description="Requests in flight to each URL, over all agent workers")
    max_tokens_in_flight: int | None = Field(
        None,
        ge=1,
        examples=[262144],
        description="[Tokens in flight](teacher-servers.md#work-in-flight) to each URL or pool replica, over all agent "
        "workers. null is 262,144, times 64 / k where k is above 64",
    )
    timeout: float = Field(
        300,
        gt=0,
        description="Seconds after which a request is sent again, unless the server is still working through its queue",
    )
    retries: int = Field(4, ge=0, description="Further attempts for a sample that fails while its server is healthy")
    max_failed_share: float = Field(
        0.1,
        ge=0,
        lt=1,
        description="The run saves and stops when more than this share of a step's or a validation's samples has "
        "failed, at the teacher, in rollout or [in the reward](rewards.md)",
    )


class Distillation(AmongVerls):
    merge_stop_tokens: bool = Field(
        True, description="All stop tokens of both models count as one symbol, and rollouts stop at any of them"
    )
    distillation_loss: Loss
    off_policy: OffPolicy
    horizon: Horizon
    teacher_models: dict[str, TeacherKeys]
    teacher_requests: TeacherRequests


class OpenEnv(Group):
    """Episodes of several turns in [an environment](agents.md). Setting `url` or `app` turns it on."""

    url: Url | None = Field(None, description="The base URL of a running OpenEnv server")
    app: Text | None = Field(
        None,
        description="In place of `url`: an app, as `module:attribute`, which the run serves on the driver's loopback. "
        "For one machine only",
    )
    reset_key: Text = Field("reset", description="The data column with the arguments of `reset`")
    action_fn: _Function | None = Field(None, description="From the model's text to an action")
    observation_fn: _Function | None = Field(None, description="From an observation to text")
    max_turns: int = Field(8, ge=1, description="The most turns of one episode")
    max_turn_tokens: int | None = Field(
        None,
        ge=1,
        examples=[256],
        description="The most tokens of one turn; null is whatever `data.max_response_length` leaves",
    )
    max_sessions: int = Field(16, ge=1, description="Open sessions, over all agent workers")
    timeout: float = Field(60, gt=0, description="Seconds for one reset or step")
    show_errors: bool = Field(
        False,
        description="An error that the environment raises in a step goes back to the model, instead of failing the "
        "episode",
    )
    headers_from_env: dict[str, Text] = Field(
        {},
        description="HTTP headers, each with the name of the environment variable that holds its value. Add each with "
        "`+`",
    )


class KeepBest(Group):
    """[Deletes all checkpoints](runs.md#keeping-the-best) but the best few and the latest."""

    count: int | None = Field(None, ge=1, examples=[3], description="How many of the best are kept")
    metric: Text | None = Field(
        None, examples=["val-aux/teacher_kl"], description="The validation metric that ranks them"
    )
    mode: Literal["auto", "max", "min"] = Field(
        "auto",
        description="`auto` is `min` for `val-aux/teacher_kl`, and `max` for accuracies, rewards and scores. Any other "
        "metric needs a mode",
    )


class Trainer(AmongVerls):
    seed: int | None = Field(None, ge=0, examples=[1], description="Sets every seed of the run that you have not set")
    quiet: bool = Field(
        False,
        description="Show a progress bar and a summary instead of verl's log. The bar says what the run is waiting "
        "for, and counts the answers of a validation. Our warnings are still shown",
    )
    gpu_memory_gb: float | None = Field(
        None,
        gt=0,
        examples=[80],
        description="The size of one GPU, against which the plan checks its [memory estimate](memory.md). null takes "
        "that of the visible cards",
    )
    max_steps_without_learning: int | None = Field(
        3,
        ge=1,
        description="Save and stop after this many [steps in a row with no update]"
        "(stopping-and-resuming.md#steps-that-learn-nothing); with null the run goes on",
    )
    max_outage_seconds: float = Field(
        600,
        gt=0,
        description="Save and stop once a teacher's server or an environment has given [no usable reply]"
        "(teacher-servers.md#when-a-teacher-fails) for this long",
    )
    max_reward_seconds: float = Field(
        600, gt=0, description="A reward that takes longer is a [failure of its row](rewards.md)"
    )
    keep_best: KeepBest


class Settings(AmongVerls):
    algorithm: Algorithm
    distillation: Distillation
    openenv: OpenEnv
    trainer: Trainer


def typed_settings(config: DictConfig) -> Settings:
    sections = {name: OmegaConf.to_container(config[name], resolve=True) for name in Settings.model_fields}
    return Settings.model_validate(sections)
