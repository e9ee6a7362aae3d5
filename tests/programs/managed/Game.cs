// A small game for the mono plugin. It prints its pid, and then answers each command with one line.
using System;
using System.Collections.Generic;
using System.IO;
using System.Linq;
using System.Reflection;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;

namespace Game {
    public enum Team : byte { Red, Blue = 200 }
    public struct Point { public float x, y; }
    public struct Slot { public short count; public string label; }
    public class Item { public int weight = 3; }
    public class Sword : Item { public int damage = 12; }
    public class Entity { public static int Count; public long id = 7; protected int level = 1; }

    public class Player : Entity {
        public class Stats { public static int Best = 41; public int wins = 5; }

        public const int MaxHealth = 1000;
        public const string Title = "hero";
        public static Player Local;
        public static Point Spawn = new Point { x = 4 };
        [ThreadStatic] public static int Turn;

        public int health = 731;
        public new int level = 9;
        public string name = "Zoë";
        public bool alive = true;
        public Team team = Team.Blue;
        public Point position = new Point { x = 1.5f, y = -2 };
        public Item held = new Sword();
        public Player friend;
        public Stats stats = new Stats();
        public int[] scores = { 10, 20, 30 };
        public short[,] grid = { { 1, 2, 3 }, { 4, 5, 6 } };
        public Slot[] slots = { new Slot { count = 2, label = "potion" }, new Slot { count = 1, label = null } };
        public List<Item> bag = new List<Item> { new Item(), new Sword() };
        public List<Point> path = new List<Point> { new Point { x = 1 }, new Point { y = 2 } };
        public Dictionary<string, int> ammo = new Dictionary<string, int> { { "bolt", 4 }, { "gone", 0 }, { "arrow", 9 } };
        public Dictionary<byte, Point> marks = new Dictionary<byte, Point> { { 3, new Point { x = 8, y = 9 } } };
        public object[] boxes = { 5, 2.5, Team.Red, "text", null };
        public KeyValuePair<int, string> pair = new KeyValuePair<int, string>(1, "one");
        public HashSet<string> seen = new HashSet<string> { "cave", "gone", "inn" };
        public decimal[] prices = { -1234.50m, decimal.MaxValue, 0.0000001m };
        public object debt = 2.5m;
        public int Gold { get; set; } = 250;

        [MethodImpl(MethodImplOptions.NoInlining)]
        public void Hurt(int amount) { health -= amount; }
    }

    public class Single<T> { public static T Instance; }
    public class Late { public static int Value = 77; }
    public class Slow { public static int Value; static Slow() { Value = 5; } }
    public class Twin { public static int Value = 1; }

    public static class Program {
        [DllImport("__Internal")] static extern IntPtr mono_class_from_mono_type(IntPtr type);
        [DllImport("__Internal")] static extern IntPtr mono_class_vtable(IntPtr domain, IntPtr klass);
        [DllImport("__Internal")] static extern IntPtr mono_domain_get();
        [DllImport("__Internal")] static extern int mono_class_instance_size(IntPtr klass);
        [DllImport("__Internal")] static extern int mono_field_get_offset(IntPtr field);

        static AppDomain other;

        static void Main() {
            Player.Local = new Player { friend = new Player { health = 55, name = "Bob" } };
            Player.Local.ammo.Remove("gone");
            Player.Local.seen.Remove("gone");
            Player.Turn = Entity.Count = Player.Stats.Best - 39;
            Single<Item>.Instance = new Sword { damage = 99 };
            Twin.Value++;
            Console.WriteLine(System.Diagnostics.Process.GetCurrentProcess().Id);
            for (string line; (line = Console.ReadLine()) != null;) {
                var words = line.Split(new[] { ' ' }, 2);
                var command = typeof(Program).GetMethod(words[0], BindingFlags.Static | BindingFlags.Public);
                Console.WriteLine(command.Invoke(null, words.Skip(1).ToArray<object>()) ?? "done");
            }
        }

        public static object Health() => Player.Local.health;
        public static void Hurt() => Player.Local.Hurt(1);
        public static void Collect() => GC.Collect();
        public static void Replace() => Player.Local = new Player { health = 500 };
        public static void Load(string name) => Type.GetType(name);
        public static void Prepare(string name) => mono_class_vtable(mono_domain_get(), ClassOf(Type.GetType(name)));
        public static void Initialise(string name) => RuntimeHelpers.RunClassConstructor(Type.GetType(name).TypeHandle);
        public static void Run(string path) => Assembly.LoadFrom(path).EntryPoint.Invoke(null, null);
        public static void Unload() => AppDomain.Unload(other);
        public static object RunInDomain(string path) {
            (other = AppDomain.CreateDomain("other")).ExecuteAssembly(path);
            return other.Id;
        }
        public static object EnterDomain() {
            (other = AppDomain.CreateDomain("other")).DoCallBack(() => Twin.Value = 30);
            return other.Id;
        }

        // Writes what reflection and the runtime's API say of each class of mscorlib, which also lays them all out.
        public static void Describe(string path) {
            const BindingFlags all = (BindingFlags)62;  // declared here; static or not; public or not
            using (var file = new StreamWriter(path))
                foreach (var type in typeof(object).Assembly.GetTypes().Where(type => !type.ContainsGenericParameters)) {
                    var fields = type.GetFields(all).Select(field => string.Join("\t", field.Name, KindOf(field)));
                    var size = mono_class_instance_size(ClassOf(type));
                    var kind = type.IsEnum ? "enum" : type.IsValueType ? "struct" : "class";
                    file.WriteLine(string.Join("\t", new[] { type.FullName, kind, $"{size}" }.Concat(fields)));
                }
        }

        static string KindOf(FieldInfo field) {
            if (field.DeclaringType.IsEnum && field.IsLiteral) return $"{field.GetRawConstantValue()}";
            var offset = mono_field_get_offset(field.FieldHandle.Value);
            return field.IsStatic ? "static" : $"{offset}";
        }

        static IntPtr ClassOf(Type type) => mono_class_from_mono_type(type.TypeHandle.Value);
    }
}
