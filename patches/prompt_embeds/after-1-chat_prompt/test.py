import transformers
from tensorrt_llm.decoding.prompts import chat_prompt


def test_rows_in_a_message_act_as_their_text(start, model, model_dir, params, check):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir)
    tokenizer.chat_template = "{% for each in messages %}<{{ each.role }}>{{ each.content }}{% endfor %}"
    rows = model.get_input_embeddings().weight.detach()[tokenizer.encode("cats")]
    prompt = chat_prompt(tokenizer, [{"role": "user", "content": ["I like ", rows, "."]}])
    check(start().generate_async(prompt, params()), tokenizer.encode("<user>I like cats."))
