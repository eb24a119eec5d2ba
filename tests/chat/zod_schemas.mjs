// Writes zod_schemas.json: npm install zod@4 zod-to-json-schema@3 && node zod_schemas.mjs > zod_schemas.json
// Each row has a name, the schema of {x: ...}, a value for x that zod takes, and one that it does not.
import { z as z3 } from "zod/v3";
import { z as z4 } from "zod/v4";
import { zodToJsonSchema } from "zod-to-json-schema";

const UUID = "123e4567-e89b-42d3-a456-426614174000";
function shared(z) {
  const pet = (kind, field) => z.object({ kind: z.literal(kind), [field]: z.boolean() });
  const tree = z.lazy(() => z.object({ children: z.array(tree).describe("Below") }));
  const point = z.object({ n: z.number().int() });
  return {
    email: [z.string().email(), "ann@example.com", "ann"],
    url: [z.string().url(), "https://example.com/a?b=1", "a b"],
    uuid: [z.string().uuid(), UUID, "123"],
    datetime: [z.string().datetime(), "2024-02-29T12:00:00Z", "2024-02-29"],
    date: [z.string().date(), "2024-02-29", "2024-13-01"],
    duration: [z.string().duration(), "P1DT2H", "1 day"],
    emoji: [z.string().emoji(), "🙂", "a"],
    ulid: [z.string().ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV", "0"],
    affixes: [z.string().startsWith("a-").endsWith(".png").max(20), "a-1.png", "a-1.jpg"],
    password: [z.string().regex(/^(?=.*\d)[a-z\d]{4,}$/), "abc1", "a1"],
    step: [z.number().positive().multipleOf(0.25), 1.75, 1.8],
    integer: [z.number().int().nonnegative(), 7, -1],
    tuple: [z.tuple([z.string(), z.number()]), ["a", 1], [1, "a"]],
    rest: [z.tuple([z.string()]).rest(z.boolean()), ["a", true], ["a", 1]],
    record: [z.record(z.string(), z.boolean()), { a: true }, { a: 1 }],
    enumKeys: [z.record(z.enum(["a", "b c"]), z.boolean()), { a: true, "b c": false }, { a: true, "b c": true, c: true }],
    patternKeys: [z.record(z.string().regex(/^k\d$/), z.boolean()), { k1: true }, { k: true }],
    tagged: [z.discriminatedUnion("kind", [pet("cat", "purrs"), pet("dog", "barks")]), { kind: "dog", barks: true }, { kind: "cat", barks: true }],
    both: [z.intersection(z.object({ a: z.boolean() }), z.object({ b: z.null() })), { a: true, b: null }, { a: true }],
    nullish: [z.array(z.string().nullish()), ["a", null], [1]],
    never: [z.array(z.never()), [], [1]],
    reused: [z.tuple([point, point]), [{ n: 1 }, { n: 2 }], [{ n: 1 }, { n: 0.5 }]],
    recursive: [tree, { children: [{ children: [] }] }, { children: [1] }],
  };
}
const versions = {
  3: [z3, zodToJsonSchema, { set: [z3.set(z3.boolean()), [true], [1]], bigint: [z3.bigint(), 1, "1"] }],
  4: [z4, z4.toJSONSchema, {
    // zod 3's schemas for these two do not say what zod 3 checks.
    time: [z4.iso.time(), "12:30:00", "25:00:00"],
    base64: [z4.base64(), "YWI=", "!"],
    local: [z4.iso.datetime({ local: true }), "2024-02-29T12:00:00", "noon"],
    // As earlier releases of zod 4 write an email's pattern.
    "email-lookahead": [z4.email({ pattern: /^(?!\.)(?!.*\.\.)[\w.+-]+@([a-z\d-]+\.)+[a-z]{2,}$/ }), "ann@example.com", "ann"],
    ipv6: [z4.ipv6(), "2001:db8::1", "x"],
    hostname: [z4.hostname(), "example.com", "a b"],
    xor: [z4.xor([z4.string().min(2), z4.string().max(3)]), "a", 1],
    deprecated: [z4.boolean().meta({ deprecated: true }).readonly(), true, 1],
  }],
};
const rows = Object.entries(versions).flatMap(([version, [z, convert, own]]) =>
  Object.entries({ ...shared(z), ...own }).map(([name, [type, good, bad]]) => {
    const hasJsonForm = !["set", "bigint"].includes(name);
    if (hasJsonForm && (!type.safeParse(good).success || type.safeParse(bad).success)) throw new Error(name);
    return JSON.stringify([`${name}-${version}`, convert(z.object({ x: type })), good, bad]);
  }),
);
console.log(`[\n${rows.join(",\n")}\n]`);
