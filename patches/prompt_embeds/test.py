from tensorrt_llm.decoding.prompts import mixed_prompt


def test_rows_of_the_embedding_table_act_as_their_tokens(start, model, prompt, params, check):
    llm = start()
    table = model.get_input_embeddings().weight.detach()
    before, after = prompt(0, 20), prompt(1, 20)
    for middle in (prompt(2, 40), prompt(3, 40)):  # the second must not reuse the first's blocks
        mixed = {
            "prompt_token_ids": [*before, *[0] * len(middle), *after],
            "prompt_embeds": table[middle],
            "prompt_embeds_mask": [False] * len(before) + [True] * len(middle) + [False] * len(after),
        }
        check(llm.generate_async(mixed, params()), [*before, *middle, *after])
        check(
            llm.generate_async(mixed_prompt(before, table[middle], after), params()),
            [*before, *middle, *after],
        )
