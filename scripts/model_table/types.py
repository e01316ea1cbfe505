"""The table is made for the model types that are trained most. Any other costs an import of transformers."""

MODEL_TYPES = """
    afmoe apertus arcee bart bert bloom camembert clip codegen cohere cohere2 deberta-v2 deepseek_v2 deepseek_v3
    distilbert electra ernie4_5 ernie4_5_moe exaone4 gemma gemma2 gemma3 gemma3_text glm glm4 gpt2 gpt_bigcode
    gpt_neox gpt_oss gptj granite granitemoe llama llava mamba mamba2 minimax_m2 ministral3 mistral mistral3 mixtral
    modernbert mpnet mpt olmo olmo2 olmo3 olmoe phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe roberta smollm3 stablelm starcoder2 t5
    vit whisper xlm-roberta
""".split()  # noqa: SIM905 - a list would take a line for each
