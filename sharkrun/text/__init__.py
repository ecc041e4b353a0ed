"""Text to tokens and back. Nothing here needs a model or a device.

tokenizer, streaming         prompts to token ids, and token ids to text as they arrive
length, surrogates           refusing a prompt that is too long, and mending one that is not Unicode
stops                        ending a choice's text at a stop string or a stop sequence
messages, roles              OpenAI's messages as plain ones, in the roles that a template has
chat, conversation           chat templates, and a whole chat as a prompt
tools, history               tools and earlier calls, in a form that the template accepts
markup, formats, inference   how a model writes a reply, and finding that out from its template
response_template            the format that a checkpoint declares instead
regex_markup                 the patterns of that declaration, as markup
scanner, arguments, reply    a reply's text split into reasoning, content and tool calls
reply_reader, reply_grammar  those parts as deltas, and the grammar of a reply
schema, patterns             JSON Schemas and their patterns, rewritten for llguidance
lark, grammar                constraints as Lark rules, and as masks over the vocabulary
grammar_tokens               the vocabulary as llguidance sees it
blame                        naming the field that an error is about
grammar_sandbox              a process in which untrusted grammars are tried first
"""
