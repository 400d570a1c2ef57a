# @package _global_
# Written by `make keys` from verl_opd/config/schema/keys.py.
algorithm:
  # The teacher's verdict on each sampled token, added to the estimator's advantage.
  teacher_advantage:
    # `true` adds it to any estimator, and `false` to none; null means only to `opd` and `opd_grpo`
    enabled: null
    # Its weight at the first step
    coef: 1.0
    # The weight moves linearly to this value
    final_coef: null
    # The step at which `final_coef` is reached; null is the last step
    schedule_steps: null
    # How much of the later tokens' terms each token inherits
    discount: 0.0
    # Each token's log-ratio is clipped to ± this
    clip: null
    # With several updates on a batch, take it anew at each, from the student as it then is
    refresh: false
  # A function that gives the advantage under the policy loss.
  token_advantage:
    # A built-in, or your own
    fn: null
    # Its keyword-only arguments. Add each with `+`
    options: {}
    # `batch` calls the function once, on the step's whole batch, before the first update
    scope: row
  # A function that multiplies the direct loss, the advantage and the token loss.
  token_weight:
    # A built-in, or your own
    fn: null
    # Its keyword-only arguments. Add each with `+`
    options: {}
    # `batch` calls the function once, on the step's whole batch, before the first update
    scope: row
  # A function that gives one more loss for each token, with a gradient.
  token_loss:
    # A built-in, or your own
    fn: null
    # Its keyword-only arguments. Add each with `+`
    options: {}
    # Its weight
    coef: 1.0
  # Whether to skip the old-log-prob pass. `auto` skips it whenever no result changes, `true` refuses a run that needs
  # it, and `false` always runs it
  force_on_policy_ratio: auto
  # Mask a sequence whose mean of exp|log q_trainer − log q_sampler| exceeds this
  seq_logprob_error_threshold: null
distillation:
  # All stop tokens of both models count as one symbol, and rollouts stop at any of them
  merge_stop_tokens: true
  distillation_loss:
    # The divergence's keyword-only arguments. Add each with `+`
    options: {}
    # The tokens that are compared
    support: teacher_topk
    # What becomes of the other tokens. `auto` is `sampled` where that is valid, and otherwise `bucket`. A resumed run
    # keeps its checkpoint's
    tail: auto
    # Sets the divergence's option of that name. For `mixed_kl` and `jsd`, 0 is forward KL and 1 is reverse KL
    reverse_weight: 0.5
    # Compute the loss from hidden states, and never build the logits. For a model where that would not be exact, `auto`
    # builds the logits and `true` refuses the run
    logit_free: auto
    # What computes the logit-free head. `auto` takes Triton on a GPU where its kernels pass a quick check, and `triton`
    # stops the run where they do not
    head_kernel: auto
  # Some prompts train on a given answer, and skip the rollout.
  off_policy:
    # Their share of the prompts
    share: 0.0
    # The data column with those answers: a text, or messages
    response_key: response
    # The last step that has any; null is every step
    steps: null
    # The weight of their negative log-likelihood
    nll_coef: 0.0
  # Training rollouts stop early. Validation keeps the whole length.
  horizon:
    # The most tokens of an answer in step 1
    start: null
    # Where the line ends, or the most that `fn` may choose; null is `data.max_response_length`
    end: null
    # The step at which a straight line reaches `end`
    steps: null
    # In place of the line: `adaptive`, or your own function of the last step's metrics
    fn: null
    # Its keyword arguments. Add each with `+`
    options: {}
  # One of the teachers. The first one's name is `teacher_model`.
  teacher_models:
    teacher_model:
      # `auto` is `url` if one is set, `pool` if `distillation.nnodes` is above 0 and no teacher is `dedicated`, and
      # else `colocated`
      placement: auto
      # The factor on its divergence and its teacher term. All teachers whose `key` fits a row teach it. At 0 it only
      # lends its fields
      weight: 1.0
      # Its own divergence; null is that of `distillation_loss`
      loss_mode: null
      # The keyword-only arguments of its divergence. Add each with `+`
      options: null
      # The base URL of a running vLLM or SGLang server
      url: null
      # The name under which that server knows the teacher or its adapter; null finds it by `model_path`
      served_model_name: null
      # The environment variable that holds that server's key. null is `VERL_OPD_TEACHER_API_KEY`, if only one server
      # would get it
      api_key_env: null
      # For `colocated` and `dedicated`: a LoRA adapter on top of `model_path`
      adapter_path: null
      # The data column with the teacher's own prompt
      prompt_key: null
      # The data column with the teacher's own images. `[]` shows it none, and null the student's
      images_key: null
      # Replaces the row's system prompt, for the teacher alone
      system_prompt: null
      # Makes the teacher's prompt from the row, its answer and its group
      prompt_fn: null
      # How its tokens are compared with the student's. `auto` is `ids` where the tokenizers agree, and otherwise
      # `bytes`
      alignment: auto
      # The template in which it reads prompts. `auto` is its own, wherever the run can give it that
      chat_template: auto
      # Options of that template, for the teacher alone. Add each with `+`
      chat_template_kwargs: null
      # For `self`: the share of the student's weights that the teacher takes on after each batch
      ema: null
      # For `colocated`, `dedicated` and `self`: the most tokens in one of the teacher's micro-batches. With null, the
      # run chooses a size
      max_token_len_per_gpu: null
  # Requests to teachers in the pool or behind a URL.
  teacher_requests:
    # Requests in flight to each URL, over all agent workers
    max_concurrency: 64
    # Tokens in flight to each URL or pool replica, over all agent workers. null is 262,144, times 64 / k where k is
    # above 64
    max_tokens_in_flight: null
    # Seconds after which a request is sent again, unless the server is still working through its queue
    timeout: 300
    # Further attempts for a sample that fails while its server is healthy
    retries: 4
    # The run saves and stops when more than this share of a step's or a validation's samples has failed, at the
    # teacher, in rollout or in the reward
    max_failed_share: 0.1
# Episodes of several turns in an environment. Setting `url` or `app` turns it on.
openenv:
  # The base URL of a running OpenEnv server
  url: null
  # In place of `url`: an app, as `module:attribute`, which the run serves on the driver's loopback. For one machine
  # only
  app: null
  # The data column with the arguments of `reset`
  reset_key: reset
  # From the model's text to an action
  action_fn: null
  # From an observation to text
  observation_fn: null
  # The most turns of one episode
  max_turns: 8
  # The most tokens of one turn; null is whatever `data.max_response_length` leaves
  max_turn_tokens: null
  # Open sessions, over all agent workers
  max_sessions: 16
  # Seconds for one reset or step
  timeout: 60
  # An error that the environment raises in a step goes back to the model, instead of failing the episode
  show_errors: false
  # HTTP headers, each with the name of the environment variable that holds its value. Add each with `+`
  headers_from_env: {}
trainer:
  # Sets every seed of the run that you have not set
  seed: null
  # Show a progress bar and a summary instead of verl's log. The bar says what the run is waiting for, and counts the
  # answers of a validation. Our warnings are still shown
  quiet: false
  # The size of one GPU, against which the plan checks its memory estimate. null takes that of the visible cards
  gpu_memory_gb: null
  # Save and stop after this many steps in a row with no update; with null the run goes on
  max_steps_without_learning: 3
  # Save and stop once a teacher's server or an environment has given no usable reply for this long
  max_outage_seconds: 600
  # A reward that takes longer is a failure of its row
  max_reward_seconds: 600
  # Deletes all checkpoints but the best few and the latest.
  keep_best:
    # How many of the best are kept
    count: null
    # The validation metric that ranks them
    metric: null
    # `auto` is `min` for `val-aux/teacher_kl`, and `max` for accuracies, rewards and scores. Any other metric needs a
    # mode
    mode: auto
