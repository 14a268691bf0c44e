"""A tenant with the architecture of Llama 3 8B, and random weights. It makes no context until a command needs one."""

import gc
import hashlib

import torch
from protocol import Reply, Tenant, serve
from transformers import LlamaConfig, LlamaForCausalLM

DEVICE = "cuda"
LAYERS = 32
SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
PROMPT_TOKENS = 16


class Llama(Tenant):
    def _drop(self) -> None:
        if self.blocks:
            self.blocks.clear()
            gc.collect()

    def _make(self, layers: int) -> None:
        self._drop()
        torch.set_default_dtype(torch.bfloat16)
        with torch.device(DEVICE):
            self.blocks.append(LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **SHAPE)).eval())

    def load(self) -> Reply:
        """Loads the kernels with a model of one layer. Many tenants fit on a small card for that."""
        self._make(1)
        self.ask("0")
        self._drop()
        torch.cuda.empty_cache()
        return {}

    def build(self, seed: str) -> Reply:
        torch.manual_seed(int(seed))
        self._make(LAYERS)
        return self.ask("0")

    def ask(self, question: str) -> Reply:
        """The first token after a prompt that follows from the question's number, and a digest of its logits."""
        prompt = [
            (int(question) * PROMPT_TOKENS + place) * 7919 % SHAPE["vocab_size"] for place in range(PROMPT_TOKENS)
        ]
        (model,) = self.blocks
        assert callable(model)
        with torch.inference_mode():
            logits = model(input_ids=torch.tensor([prompt], device=DEVICE), logits_to_keep=1).logits[0, -1]
            assert logits.isfinite().all(), "the logits are not finite"
            digest = hashlib.sha256(logits.float().cpu().numpy()).hexdigest()
            return {"token": int(logits.argmax()), "logits": digest}


if __name__ == "__main__":
    serve(Llama())
