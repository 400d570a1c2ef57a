# @package _global_
# What every `algorithm=` preset shares. The defaults are for GPUs.

# Internal: how the plugin knows that it is selected, which keys were typed, and a sweep's trial.
verl_opd:
  preset: ???
  typed: []
  trial: null
  strategies: {dp: fsdp2}
  stale_rollouts: {colocate_async: token, separate_async: token}

algorithm:
  _target_: verl_opd.integration.config_classes.AlgorithmConfig

  # The teacher's verdict on each sampled token, added to the estimator's advantage.
  teacher_advantage:
    # true adds it to any estimator, and false to none; null means only to `opd` and `opd_grpo`.
    enabled: null
    # Its weight at the first step.
    coef: 1.0
    # If set, the weight moves linearly from coef to this value.
    final_coef: null
    # The step at which final_coef is reached; null is the last step.
    schedule_steps: null
    # How much of the later tokens' terms each token inherits.
    discount: 0.0
    # Each token's log-ratio is clipped to [-clip, clip].
    clip: null

  # Each fn is `file.py:function`, `module:function` or a name in verl_opd.objectives; see docs/your-own-objective.md.
  token_advantage:
    # Gives the advantage under the policy loss.
    fn: null
    # Its keyword-only arguments. Add each with `+`.
    options: {}
  token_weight:
    # Multiplies the direct loss, the advantage and the token loss.
    fn: null
    options: {}
  token_loss:
    # One more loss for each token, with a gradient.
    fn: null
    options: {}
    # Its weight.
    coef: 1.0

  # Skip the old-log-prob pass: auto (whenever no result changes), true or false.
  force_on_policy_ratio: auto

  # Mask a sequence whose mean exp|log q_trainer - log q_sampler| exceeds this.
  seq_logprob_error_threshold: null

  rollout_correction:
    # Importance weights correct the stale rollouts of the async modes.
    rollout_is: ${oc.select:verl_opd.stale_rollouts.${trainer.v1.trainer_mode},null}

distillation:
  _target_: verl_opd.integration.config_classes.DistillationConfig

  # All stop tokens of both models count as one symbol, and rollouts stop at any of them.
  merge_stop_tokens: true

  # Some prompts train on an answer from the data, and skip the rollout; see docs/given-answers.md.
  off_policy:
    # Their share of the prompts.
    share: 0.0
    # The data column with those answers: a text, or a list of messages.
    response_key: response
    # The last step that has any; null is every step.
    steps: null
    # The weight of their negative log-likelihood.
    nll_coef: 0.0

  distillation_loss:
    _target_: verl_opd.integration.config_classes.DistillationLossConfig
    # A divergence (a name in verl_opd.objectives, or your own), a mode of verl's registry, or null for no direct loss.
    loss_mode: null
    # The divergence's keyword-only arguments. Add each with `+`.
    options: {}
    topk: 64
    # The tokens that are compared: teacher_topk, student_topk or full.
    support: teacher_topk
    # What becomes of the other tokens: sampled, bucket or renormalize. auto is sampled where that is valid, and else
    # bucket; a resumed run keeps its checkpoint's. See docs/tail.md.
    tail: auto
    # Reaches the divergence's option of this name. For mixed_kl and jsd, 0 is forward KL and 1 is reverse KL.
    reverse_weight: 0.5
    # Compute from hidden states and never build the logits: auto, true or false.
    logit_free: auto
    # What computes it: triton, torch, or auto, which takes Triton on a GPU where its kernels pass a quick check.
    head_kernel: auto
    # null follows algorithm.adv_estimator: every estimator but `opd` uses task rewards.
    use_task_rewards: null

  teacher_models:
    teacher_model:
      _target_: verl_opd.integration.config_classes.TeacherConfig
      # auto, colocated, pool, url or self.
      placement: auto
      # The base URL of a running vLLM or SGLang server.
      url: null
      # The name under which that server knows the teacher or its adapter; null finds it by model_path.
      served_model_name: null
      # The environment variable that holds that server's key; null is VERL_OPD_TEACHER_API_KEY.
      api_key_env: null
      # For placement=colocated: a LoRA adapter on top of model_path.
      adapter_path: null
      # The data column with the teacher's own prompt.
      prompt_key: null
      # Replaces the row's system prompt, for the teacher alone.
      system_prompt: null
      # `(messages, row, group) -> messages or None`, as file.py:function or module:function; or successful_sibling.
      prompt_fn: null
      # How its tokens are compared with the student's: ids or bytes. auto is ids where the tokenizers agree.
      alignment: auto
      # The template in which it reads prompts: student or own. auto is student where ids are compared, and else own.
      chat_template: auto
      # Options of that template, for the teacher alone. Add each with `+`.
      chat_template_kwargs: null
      # For placement=self: the share of the student's weights that the teacher takes on after each step.
      ema: null
      # For placement=colocated or self: the tokens of one micro-batch. null chooses; see docs/teachers.md.
      max_token_len_per_gpu: null

  # Requests to teachers in the pool or behind a URL.
  teacher_requests:
    # Requests in flight to each URL, over all agent workers.
    max_concurrency: 64
    # Tokens in flight to each URL or pool replica, over all agent workers. null is 262,144, and fewer above topk=64.
    max_tokens_in_flight: null
    # Seconds after which a request is sent again, unless the server is still working through its queue.
    timeout: 300
    # Further attempts for a sample that fails while its server is well.
    retries: 4
    # The run saves a checkpoint and stops when more than this share of a step's samples has failed.
    max_failed_share: 0.1

# Multi-turn episodes in an OpenEnv environment. Setting url or app turns it on.
openenv:
  # The base URL of a running server.
  url: null
  # Or `module:attribute` of an OpenEnv app, which the run serves on loopback.
  app: null
  # The data column with the arguments of `reset`.
  reset_key: reset
  # `module:function` or `file.py:function`, from the model's text to an action.
  action_fn: null
  # The same, from an observation to text.
  observation_fn: null
  max_turns: 8
  # The most tokens of one turn; null is whatever data.max_response_length leaves.
  max_turn_tokens: null
  # Open sessions over all agent workers.
  max_sessions: 16
  # Seconds for one reset or step.
  timeout: 60
  # An error that the environment raises in a step goes back to the model, instead of failing the episode.
  show_errors: false
  # HTTP headers, each with the name of the environment variable that holds its value. Add each with `+`.
  headers_from_env: {}

data:
  train_files: null
  # null: no validation.
  val_files: null
  train_batch_size: 128
  max_prompt_length: 1024
  max_response_length: 2048
  # Otherwise verl cuts the start off a long prompt.
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: null
    # auto packs the samples of each model for which that is exact; true refuses the others.
    use_remove_padding: auto
  actor:
    strategy: ${oc.select:verl_opd.strategies.${model_engine},${model_engine}}
    # One update per batch.
    ppo_mini_batch_size: ${data.train_batch_size}
    use_dynamic_bsz: true
    checkpoint:
      # hf_model is the copy that transformers loads.
      save_contents: [model, optimizer, extra, hf_model]
  rollout:
    name: vllm
    tensor_model_parallel_size: 1
    agent:
      agent_loop_manager_class: verl_opd.integration.agent_worker.AgentManager

trainer:
  project_name: verl_opd
  experiment_name: ${verl_opd.preset}
  logger: [console]
  # The last step is saved too.
  save_freq: 100
  v1:
    separate_async:
      parameter_sync_step: 1

  # The run saves and stops after this many steps in a row in which no update could be made. null goes on.
  max_steps_without_learning: 3

  # The run saves and stops once a teacher's server or an environment has given no usable reply for this long.
  max_outage_seconds: 600

  # A reward that takes longer is a failure of its row.
  max_reward_seconds: 600

  # The size of one GPU, against which the plan checks its memory estimate. null takes that of the visible cards.
  gpu_memory_gb: null

  # Show a progress bar and a summary instead of verl's log.
  quiet: false

  # Delete all checkpoints but the best few and the latest.
  keep_best:
    count: null
    # The name of a validation metric.
    metric: null
    # max or min; auto is min for val-aux/teacher_kl and max for the others.
    mode: auto
