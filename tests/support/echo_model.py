"""A made-up architecture that carries state from token to token outside attention. Importing it registers it."""

from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class EchoConfig(LlamaConfig):
    model_type = "echo"


class EchoMLP(LlamaMLP):
    def __init__(self, config, layer_idx):
        super().__init__(config)
        self.layer_idx = layer_idx

    def forward(self, hidden):
        echo = hidden.cumsum(dim=1) - hidden
        echo[..., :-1] = 0  # one faint channel, and none in the first layer
        return super().forward(hidden + 0.1 * self.layer_idx * echo)


class EchoForCausalLM(LlamaForCausalLM):
    config_class = EchoConfig

    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            layer.mlp = EchoMLP(config, index)
        self.post_init()


AutoConfig.register("echo", EchoConfig, exist_ok=True)
AutoModelForCausalLM.register(EchoConfig, EchoForCausalLM, exist_ok=True)
