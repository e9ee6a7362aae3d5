// An assembly that Game.cs loads later. One of its classes has the name of one of the game's.
namespace Game { public class Twin { public static int Value = 1; } }

public class Mod {
    public static Mod Instance;
    public int first = 1, second = 2;

    static void Main() { Instance = new Mod(); Game.Twin.Value = 600; }
}
