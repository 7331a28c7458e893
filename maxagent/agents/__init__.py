"""All that asks a language model. What a model answers is checked by the judge or the verifier, like anyone's code.

max_kernel.py         `maxagent kernel write`, `port` and `resume`: the LangGraph graph in kernel_graph.py, whose
                      nodes share a kernel_job.py. torch_workload.py gives it a PyTorch module as a workload
explanation.py        `maxagent kernel explain`
llm.py                `Llm`, which a search or a migration takes as its assistant
search_session.py     a model's mutations in a search
migration_session.py  a model's help in a migration: example_proposals.py and repair.py
prompting.py          the templates in prompts/, with reference_cards.py for the manuals in cards/
answers.py            reading a reply
models/               the LLM client and its providers
"""
