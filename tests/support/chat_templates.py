"""Minimal chat templates, each with one behavior of a published model's template."""

_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
_TURNS_WITH_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
)


def add_generation_prompt(turns, suffix=""):
    return turns + "{% if add_generation_prompt %}<|im_start|>assistant\n" + suffix + "{% endif %}"


CHAT_TEMPLATES = {
    "plain": add_generation_prompt(_TURNS),
    "open_think": add_generation_prompt(_TURNS, "<think>\n"),
    "always_think": add_generation_prompt(_TURNS_WITH_REASONING, "<think>\n"),
    "closed_think": add_generation_prompt(_TURNS, "<think>\n\n</think>\n\n"),
    "open_thought": add_generation_prompt(_TURNS, "<thought>\n"),
    "channels": (
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        "<|message|>{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "rejects_system": add_generation_prompt(
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}" + _TURNS
    ),
    "drops_system": add_generation_prompt(_TURNS.replace("in messages", "in messages if m.role != 'system'")),
    "chunks": add_generation_prompt(
        _TURNS.replace("{{ m.content }}", "{% for c in m.content %}{{ c.text }}{% endfor %}")
    ),
    "dated": add_generation_prompt("Today: {{ strftime_now('%d %b %Y') }}\n" + _TURNS),
}
