// Parses PTX text into instructions. It refuses every directive and opcode that it does not know.
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "machine.h"

enum { TOKEN_BYTES = 200 };

typedef enum { REGISTER, ADDRESS, DYNAMIC_SHARED } SymbolKind;

typedef struct {
  char name[TOKEN_BYTES];
  SymbolKind kind;
  u64 value;  // A register's first plane, an address, or dynamic shared memory's alignment.
  u32 count;  // For `%r<5>`, which declares %r0 to %r4. Otherwise 0.
  bool is_wide;
  bool is_predicate;
} Symbol;

// A label's definition, or a use of it.
typedef struct {
  char name[TOKEN_BYTES];
  u32 instruction;
} Label;

typedef struct {
  const char *rest;  // The text after `token`.
  char token[TOKEN_BYTES];
  int line;
  char *message;
  jmp_buf on_error;
  Program *program;
  Variable *variables;
  LIST(Symbol) symbols;  // The innermost scope is last.
  // These are of the kernel that is being parsed:
  Kernel *kernel;
  LIST(Instruction) code;
  LIST(u64) constants;
  LIST(Label) labels;    // Of the open scopes.
  LIST(Label) branches;  // Those whose label is not found yet.
} Parser;

__attribute__((format(printf, 2, 3))) _Noreturn static void refuse(Parser *parser,
                                                                   const char *format, ...) {
  char what[MESSAGE_BYTES - 30];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof what, format, arguments);
  va_end(arguments);
  snprintf(parser->message, MESSAGE_BYTES, "%s (PTX line %d)", what, parser->line);
  longjmp(parser->on_error, 1);
}

static u32 round_up(u32 value, u32 multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Tokens

static void skip_space_and_comments(Parser *parser) {
  for (;;) {
    if (!strncmp(parser->rest, "//", 2)) parser->rest += strcspn(parser->rest, "\n");
    if (!isspace((u8)*parser->rest)) return;
    parser->line += *parser->rest++ == '\n';
  }
}

// A word may hold "::", as in ld.shared::cta, but one colon ends a label.
static int word_length(const char *text) {
  for (int length = 0;;) {
    if (isalnum((u8)text[length]) || (text[length] && strchr("_$%.", text[length]))) {
      length++;
    } else if (!strncmp(text + length, "::", 2)) {
      length += 2;
    } else {
      return length;
    }
  }
}

// A token is a word or one other character. At the end of the text it is empty.
static void advance(Parser *parser) {
  skip_space_and_comments(parser);
  int length = word_length(parser->rest);
  if (length == 0 && *parser->rest) length = 1;
  if (length >= TOKEN_BYTES) refuse(parser, "a name is too long");
  memcpy(parser->token, parser->rest, length);
  parser->token[length] = '\0';
  parser->rest += length;
}

static bool is_at(const Parser *parser, const char *token) { return !strcmp(parser->token, token); }

static bool accept(Parser *parser, const char *token) {
  if (!is_at(parser, token)) return false;
  advance(parser);
  return true;
}

static void expect(Parser *parser, const char *token) {
  if (!accept(parser, token)) refuse(parser, "expected '%s' but found '%s'", token, parser->token);
}

static void take_word(Parser *parser, char word[TOKEN_BYTES]) {
  if (!word_length(parser->token)) refuse(parser, "expected a name but found '%s'", parser->token);
  strcpy(word, parser->token);
  advance(parser);
}

// An integer, or the bits of a float, which are written 0f3F800000 or 0d3FF0000000000000.
static u64 take_number(Parser *parser) {
  bool is_negative = accept(parser, "-");
  const char *token = parser->token;
  bool is_float = token[0] == '0' && token[1] && strchr("fFdD", token[1]);
  char *end;
  u64 value = is_float ? strtoull(token + 2, &end, 16) : strtoull(token, &end, 0);
  if (!isdigit((u8)token[0]) || (*end && strcmp(end, "U")) || (is_float && is_negative)) {
    refuse(parser, "expected a number but found '%s'", token);
  }
  advance(parser);
  return is_negative ? -value : value;
}

// The size of a type such as .u32. A predicate counts as one byte.
static int take_type_bytes(Parser *parser) {
  if (accept(parser, ".pred")) return 1;
  int bits = 0;
  int length = 0;
  sscanf(parser->token, ".%*1[busf]%d%n", &bits, &length);
  if (parser->token[length] || (bits != 8 && bits != 16 && bits != 32 && bits != 64)) {
    refuse(parser, "unknown type %s", parser->token);
  }
  advance(parser);
  return bits / 8;
}

// Operands

static Operand constant(Parser *parser, u64 value) {
  u32 index = 0;
  while (index < parser->constants.length && parser->constants.items[index] != value) index++;
  if (index == parser->constants.length) APPEND(parser->constants, value);
  return (Operand){.bank = CONSTANTS, .plane = 2 * index, .is_wide = true};
}

// Returns which of a symbol's registers a name is, or -1.
static long match(const Symbol *symbol, const char *name) {
  size_t length = strlen(symbol->name);
  if (strncmp(symbol->name, name, length)) return -1;
  if (!symbol->count) return name[length] ? -1 : 0;
  char *end;
  long number = strtol(name + length, &end, 10);
  return isdigit((u8)name[length]) && !*end && number < symbol->count ? number : -1;
}

// A number, a register, or a variable's address.
static Operand take_value(Parser *parser) {
  if (is_at(parser, "-") || isdigit((u8)parser->token[0])) {
    return constant(parser, take_number(parser));
  }
  for (u32 i = parser->symbols.length; i--;) {
    const Symbol *symbol = &parser->symbols.items[i];
    long number = match(symbol, parser->token);
    if (number < 0) continue;
    advance(parser);
    if (symbol->kind == ADDRESS) return constant(parser, symbol->value);
    if (symbol->kind == DYNAMIC_SHARED) {
      Kernel *kernel = parser->kernel;
      kernel->static_shared_bytes = round_up(kernel->static_shared_bytes, symbol->value);
      return constant(parser, kernel->static_shared_bytes);
    }
    return (Operand){.plane = symbol->value + number * (symbol->is_wide ? 2 : 1),
                     .is_wide = symbol->is_wide,
                     .is_predicate = symbol->is_predicate};
  }
  refuse(parser, "unknown name %s", parser->token);
}

// Returns the operand's letter, as `find_opcode` takes it.
static char take_operand(Parser *parser, Operand *operand) {
  if (accept(parser, "[")) {
    *operand = take_value(parser);
    if (accept(parser, "+")) operand->offset = take_number(parser);
    expect(parser, "]");
    return 'm';
  }
  if (accept(parser, "_")) {
    *operand = (Operand){.plane = PLANE_SINK};
    return '_';
  }
  if (isdigit((u8)parser->token[0]) && strchr(parser->token, '.')) {
    advance(parser);
    return 'f';
  }
  bool is_negated = accept(parser, "!");
  *operand = take_value(parser);
  operand->is_negated = is_negated;
  return is_negated ? '!' : operand->bank == CONSTANTS ? 'i' : operand->is_wide ? 'R' : 'r';
}

static void take_operands(Parser *parser, Instruction *instruction, char *letters) {
  Operand operands[MAX_OPERANDS] = {0};
  int count = 0;
  for (; !is_at(parser, ";"); count++) {
    if (count == MAX_OPERANDS) refuse(parser, "too many operands");
    if (count && accept(parser, "|")) {
      *letters++ = '|';
    } else if (count) {
      expect(parser, ",");
    }
    if (accept(parser, "{")) *letters++ = '{';
    *letters++ = take_operand(parser, &operands[count]);
    if (accept(parser, "}")) *letters++ = '}';
  }
  size_t bytes = (count < MIN_OPERAND_SLOTS ? MIN_OPERAND_SLOTS : count) * sizeof(Operand);
  instruction->operands = memcpy(malloc(bytes), operands, bytes);
  instruction->num_operands = count;
}

static void drop_cache_policy(Parser *parser, Instruction *instruction, char *letters) {
  size_t length = strlen(letters);
  if (!length || !strchr("Ri", letters[length - 1])) {
    refuse(parser, ".L2::cache_hint needs a policy of 64 bits as the last operand");
  }
  letters[length - 1] = '\0';
  instruction->num_operands--;
}

// Statements

static void check_target(Parser *parser, const char *name, int target) {
  const Program *program = parser->program;
  if (target == SM_90A) {
    if (program->target != 90 || !program->is_target_specific) {
      refuse(parser, "the opcode %s needs .target sm_90a", name);
    }
  } else if (program->target < target) {
    refuse(parser, "the opcode %s needs .target sm_%d or later", name, target);
  }
}

static void parse_instruction_or_label(Parser *parser) {
  Instruction instruction = {.line = parser->line, .is_guarded = accept(parser, "@")};
  if (instruction.is_guarded) take_operand(parser, &instruction.guard);
  Label word = {.instruction = parser->code.length};
  take_word(parser, word.name);
  if (accept(parser, ":")) {
    APPEND(parser->labels, word);
    return;
  }
  bool has_cache_policy = strstr(word.name, ".L2::cache_hint");
  drop_hints(word.name);
  if (!is_known_opcode(word.name)) {
    refuse(parser, "unknown opcode %s in kernel %s", word.name, parser->kernel->name);
  }
  instruction.opcode = find_opcode(word.name, "l");
  if (instruction.opcode) {
    Label target = {.instruction = parser->code.length};
    take_word(parser, target.name);
    APPEND(parser->branches, target);
    instruction.operands = calloc(1, sizeof(Operand));
  } else {
    char letters[4 * MAX_OPERANDS + 1] = "";
    take_operands(parser, &instruction, letters);
    if (has_cache_policy) drop_cache_policy(parser, &instruction, letters);
    instruction.opcode = find_opcode(word.name, letters);
    if (!instruction.opcode) {
      refuse(parser, "the opcode %s does not take these operands", word.name);
    }
  }
  check_target(parser, word.name, instruction.opcode->target);
  expect(parser, ";");
  APPEND(parser->code, instruction);
  parser->kernel->has_matrix |= strstr(word.name, "mma.") != NULL;
  parser->kernel->has_grid_wait |= !strcmp(word.name, "griddepcontrol.wait");

  u32 bytes = instruction.opcode->element_bytes * instruction.opcode->num_elements;
  if (instruction.opcode->space == SHARED && bytes < parser->kernel->shared_granule) {
    parser->kernel->shared_granule = bytes;
  }
}

static void parse_registers(Parser *parser) {
  bool is_predicate = is_at(parser, ".pred");
  bool is_wide = take_type_bytes(parser) == 8;
  do {
    Symbol symbol = {.kind = REGISTER,
                     .value = parser->kernel->num_planes,
                     .is_wide = is_wide,
                     .is_predicate = is_predicate};
    take_word(parser, symbol.name);
    if (accept(parser, "<")) {
      symbol.count = take_number(parser);
      expect(parser, ">");
    }
    parser->kernel->num_planes += (symbol.count ? symbol.count : 1) * (is_wide ? 2 : 1);
    APPEND(parser->symbols, symbol);
  } while (accept(parser, ","));
  expect(parser, ";");
}

// Shared arrays are aligned to at least 16 bytes.
static u32 parse_alignment(Parser *parser) {
  u64 alignment = accept(parser, ".align") ? take_number(parser) : 1;
  if (alignment > 1024) refuse(parser, "alignment over 1024");
  return alignment < 16 ? 16 : alignment;
}

// Parses `.b8 name[64];`, and returns the size, which is 0 if the brackets are empty.
static u32 parse_shared_array(Parser *parser, Symbol symbol) {
  u32 element_bytes = take_type_bytes(parser);
  take_word(parser, symbol.name);
  APPEND(parser->symbols, symbol);
  expect(parser, "[");
  u32 length = is_at(parser, "]") ? 0 : take_number(parser);
  expect(parser, "]");
  expect(parser, ";");
  return element_bytes * length;
}

// Parses what follows .global. The variable starts as zeros, far from any other memory.
static void parse_variable(Parser *parser) {
  static u64 next_address = 1ull << 60;
  parse_alignment(parser);
  u64 size = take_type_bytes(parser);
  Symbol symbol = {.kind = ADDRESS, .value = next_address += 1ull << 36};
  take_word(parser, symbol.name);
  APPEND(parser->symbols, symbol);
  if (accept(parser, "[")) {
    u64 length = take_number(parser);
    if (length > 1 << 28) refuse(parser, "the variable %s is too large", symbol.name);
    size *= length;
    expect(parser, "]");
  }
  expect(parser, ";");
  Variable *variable = calloc(1, sizeof(Variable) + size);
  *variable = (Variable){.next = parser->variables, .address = symbol.value, .size = size};
  parser->variables = variable;
}

// Points a scope's branches at its labels, and forgets the labels. Other branches go outward.
static void close_labels(Parser *parser, u32 first_label, u32 first_branch) {
  u32 num_open = first_branch;
  for (u32 i = first_branch; i < parser->branches.length; i++) {
    Label branch = parser->branches.items[i];
    const Label *label = parser->labels.items + first_label;
    const Label *end = parser->labels.items + parser->labels.length;
    while (label < end && strcmp(label->name, branch.name)) label++;
    if (label < end) {
      parser->code.items[branch.instruction].operands[0].offset = label->instruction;
    } else {
      parser->branches.items[num_open++] = branch;
    }
  }
  parser->branches.length = num_open;
  parser->labels.length = first_label;
}

static void parse_scope(Parser *parser) {
  Kernel *kernel = parser->kernel;
  u32 num_outer_symbols = parser->symbols.length;
  u32 num_outer_labels = parser->labels.length;
  u32 num_outer_branches = parser->branches.length;
  expect(parser, "{");
  while (!accept(parser, "}")) {
    if (is_at(parser, "{")) {
      parse_scope(parser);
    } else if (accept(parser, ".reg")) {
      parse_registers(parser);
    } else if (parser->code.length == 0 && accept(parser, ".shared")) {
      u32 address = round_up(kernel->static_shared_bytes, parse_alignment(parser));
      u32 size = parse_shared_array(parser, (Symbol){.kind = ADDRESS, .value = address});
      kernel->static_shared_bytes = address + round_up(size, 16);
    } else if (accept(parser, ".global")) {
      parse_variable(parser);
    } else if (accept(parser, ".pragma")) {
      while (parser->token[0] && !accept(parser, ";")) advance(parser);
    } else if (parser->token[0] == '.') {
      refuse(parser, "unknown directive %s in kernel %s", parser->token, kernel->name);
    } else {
      parse_instruction_or_label(parser);
    }
  }
  close_labels(parser, num_outer_labels, num_outer_branches);
  parser->symbols.length = num_outer_symbols;
}

// Kernels

static void parse_params(Parser *parser) {
  Kernel *kernel = parser->kernel;
  expect(parser, "(");
  while (!accept(parser, ")")) {
    if (kernel->num_params == MAX_PARAMS) refuse(parser, "too many parameters");
    if (kernel->num_params) expect(parser, ",");
    expect(parser, ".param");
    Symbol symbol = {.kind = ADDRESS, .value = 8 * kernel->num_params};
    kernel->param_bytes[kernel->num_params++] = take_type_bytes(parser);
    accept(parser, ".ptr");
    accept(parser, ".global");
    if (accept(parser, ".align")) take_number(parser);
    take_word(parser, symbol.name);
    APPEND(parser->symbols, symbol);
  }
}

static void parse_block_shape(Parser *parser, u32 shape[3]) {
  for (int axis = 0; axis < 3; axis++) {
    shape[axis] = axis == 0 || accept(parser, ",") ? take_number(parser) : 1;
  }
}

static void parse_tuning(Parser *parser) {
  while (!is_at(parser, "{")) {
    if (accept(parser, ".maxntid")) {
      u32 shape[3];
      parse_block_shape(parser, shape);
      parser->kernel->max_threads = shape[0] * shape[1] * shape[2];
    } else if (accept(parser, ".reqntid")) {
      parse_block_shape(parser, parser->kernel->required_block);
    } else if (accept(parser, ".minnctapersm") || accept(parser, ".maxnreg")) {
      take_number(parser);
    } else {
      refuse(parser, "unknown directive %s", parser->token);
    }
  }
}

static bool computes_f32(const char *name) {
  static const char *const OTHERS[] = {"mov.", "selp.", "ld.", "st.", "atom.", "red.", "setp."};
  for (size_t i = 0; i < sizeof OTHERS / sizeof *OTHERS; i++) {
    if (starts_with(name, OTHERS[i])) return false;
  }
  // A conversion's result is the first of its two types.
  return strstr(name, starts_with(name, "cvt.") ? ".f32." : ".f32");
}

// By the PTX ISA, a narrow store takes a register's low bits. But if float arithmetic wrote the
// register, ptxas 13.0 converts its value to an integer instead.
static void check_narrow_stores(Parser *parser) {
  bool *is_float = calloc(parser->kernel->num_planes, sizeof(bool));
  const Instruction *end = parser->code.items + parser->code.length;
  for (const Instruction *each = parser->code.items; each < end; each++) {
    const Opcode *opcode = each->opcode;
    const Operand *operands = each->operands;
    bool has_float_source = false;
    for (int i = 1; i < each->num_operands; i++) {
      has_float_source |= operands[i].bank == REGISTERS && is_float[operands[i].plane];
    }
    if (opcode->operands[0] == 'd' || opcode->operands[0] == 'e') {
      bool is_copy = starts_with(opcode->name, "mov.") && each->num_operands == 2;
      is_float[operands[0].plane] = is_copy ? has_float_source : computes_f32(opcode->name);
    } else if (starts_with(opcode->name, "st.") && opcode->element_bytes < 4 && has_float_source) {
      free(is_float);
      parser->line = each->line;
      refuse(parser, "ptxas miscompiles %s of a float's low bits, in kernel %s", opcode->name,
             parser->kernel->name);
    }
  }
  free(is_float);
}

static void finish_kernel(Parser *parser) {
  Kernel *kernel = parser->kernel;
  if (kernel->static_shared_bytes > 48 << 10) refuse(parser, "over 48 KiB of static shared memory");
  APPEND(parser->code, (Instruction){.opcode = find_opcode("ret", ""), .line = parser->line});
  if (parser->branches.length) {
    refuse(parser, "unknown label %s in kernel %s", parser->branches.items[0].name, kernel->name);
  }
  kernel->variables = parser->variables;
  kernel->num_instructions = parser->code.length;
  check_narrow_stores(parser);
  size_t code_bytes = parser->code.length * sizeof(Instruction);
  kernel->code = memcpy(malloc(code_bytes), parser->code.items, code_bytes);
  kernel->constants = aligned_alloc(sizeof(Plane), 2 * parser->constants.length * sizeof(Plane));
  for (u32 i = 0; i < parser->constants.length; i++) {
    FOR_ALL_LANES(lane) {
      kernel->constants[2 * i].lanes[lane] = parser->constants.items[i];
      kernel->constants[2 * i + 1].lanes[lane] = parser->constants.items[i] >> 32;
    }
  }
}

static void parse_kernel(Parser *parser, Program *program) {
  char name[TOKEN_BYTES];
  take_word(parser, name);
  parser->kernel = malloc(sizeof(Kernel));
  *parser->kernel = (Kernel){.next = program->kernels,
                             .name = strdup(name),
                             .shared_granule = MAX_ACCESS_BYTES,
                             .num_planes = NUM_SPECIAL_PLANES};
  program->kernels = parser->kernel;
  parser->code.length = 0;
  parser->constants.length = 0;
  u32 num_module_symbols = parser->symbols.length;
  parse_params(parser);
  parse_tuning(parser);
  parse_scope(parser);
  finish_kernel(parser);
  parser->symbols.length = num_module_symbols;
}

static void declare_special_registers(Parser *parser) {
  static const Symbol VECTORS[] = {{"%tid", REGISTER, PLANE_TID},
                                   {"%ntid", REGISTER, PLANE_NTID},
                                   {"%ctaid", REGISTER, PLANE_CTAID},
                                   {"%nctaid", REGISTER, PLANE_NCTAID}};
  static const char *const AXES[] = {".x", ".y", ".z"};
  for (int i = 0; i < 4; i++) {
    for (int axis = 0; axis < 3; axis++) {
      Symbol symbol = VECTORS[i];
      strcat(symbol.name, AXES[axis]);
      symbol.value += axis;
      APPEND(parser->symbols, symbol);
    }
  }
  APPEND(parser->symbols, (Symbol){"%laneid", REGISTER, PLANE_LANEID});
}

static void parse_version_and_target(Parser *parser, Program *program) {
  expect(parser, ".version");
  int major;
  int minor;
  if (sscanf(parser->token, "%d.%d", &major, &minor) != 2) {
    refuse(parser, "unknown version %s", parser->token);
  }
  program->version = 10 * major + minor;
  advance(parser);
  expect(parser, ".target");
  char suffix = '\0';
  if (sscanf(parser->token, "sm_%d%c", &program->target, &suffix) < 1 ||
      (suffix && suffix != 'a')) {
    refuse(parser, "unknown target %s", parser->token);
  }
  program->is_target_specific = suffix;
  if (suffix && program->version < 80) {
    refuse(parser, "the target %s needs .version 8.0 or later", parser->token);
  }
  advance(parser);
}

static bool parse_module(Parser *parser, Program *program) {
  if (setjmp(parser->on_error)) return false;
  declare_special_registers(parser);
  advance(parser);
  parse_version_and_target(parser, program);
  expect(parser, ".address_size");
  expect(parser, "64");
  while (parser->token[0]) {
    accept(parser, ".visible");
    if (accept(parser, ".entry")) {
      parse_kernel(parser, program);
    } else if (accept(parser, ".global")) {
      parse_variable(parser);
    } else if (accept(parser, ".extern") && accept(parser, ".shared")) {
      parse_shared_array(parser,
                         (Symbol){.kind = DYNAMIC_SHARED, .value = parse_alignment(parser)});
    } else {
      refuse(parser, "unknown directive %s", parser->token);
    }
  }
  return true;
}

bool parse_ptx(const char *text, Program *program, char message[MESSAGE_BYTES]) {
  Parser parser = {.rest = text, .line = 1, .message = message, .program = program};
  *program = (Program){0};
  bool is_parsed = parse_module(&parser, program);
  free(parser.symbols.items);
  free(parser.code.items);
  free(parser.constants.items);
  free(parser.labels.items);
  free(parser.branches.items);
  return is_parsed;
}
