// A copy button takes a block's `data-copy`, if it has one, in place of its text. This gives that
// attribute to each example with prompts, so that only what a reader would type is copied.
{
  // As doctest reads it, a statement goes on for as long as lines start with "...".
  const STATEMENT = /^>>> .*(?:\n\.\.\.(?: .*)?$)*/gm;
  // A command goes on after a line that ends with a backslash.
  const COMMAND = /^\$ (?:.*\\\n)*.*/gm;

  const python = (statement) => {
    const code = statement.replace(/^(?:>>>|\.\.\.) ?/gm, "");
    // Python's prompt needs an empty line to end an indented block.
    return /:\n/.test(code) ? `${code.trimEnd()}\n` : code;
  };
  const shell = (command) => command.slice("$ ".length);

  for (const block of document.querySelectorAll(".highlight pre > code")) {
    const text = block.textContent;
    const typed = text.match(STATEMENT)?.map(python) ?? text.match(COMMAND)?.map(shell);
    if (typed) block.dataset.copy = typed.join("\n");
  }
}
